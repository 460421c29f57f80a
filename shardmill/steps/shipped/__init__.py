"""The steps that come with shardmill. They use nothing that a user's step could not."""
