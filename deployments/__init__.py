"""What turns recipes into Prefect deployments, on one machine or on work pools."""
