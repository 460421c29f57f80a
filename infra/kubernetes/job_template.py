"""Prints worker/job-template.json: the template that `shardmill deploy` gives a new pool, less examples."""

import json

from shardmill.deployments.templates import base_job_template

if __name__ == "__main__":
    template = base_job_template("kubernetes")
    for variable in template["variables"]["properties"].values():
        variable.pop("examples", None)
    print(json.dumps(template, indent=2))
