"""Groups that are independent given a few shared numbers, such as the subjects of a growth curve, move side by side.

``structure`` proves the independence, ``transport`` holds and learns how each group follows the shared numbers, and
``kernel`` samples.
"""
