"""What warm-up learns.

``step_size``, ``metric`` and ``trajectory_length`` are the parts. The other modules combine them for one kernel each.
"""
