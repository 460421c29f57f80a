"""Steps: functions of the user's that add columns to the table."""
