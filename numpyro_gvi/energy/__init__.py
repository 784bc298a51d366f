"""The loss plus minus the log-prior: its values, its sparse curvature, and a hierarchy's nest."""
