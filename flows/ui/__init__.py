"""What people see of a run: the terminal, and the form in Prefect's UI."""
