"""From a formula and a table to a design matrix, its prior and its regression. It loads formulaic and pandas."""
