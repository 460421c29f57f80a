"""`shardmill view`: a version in the browser, to look at every sample and decide."""
