"""The pages of docs/guide as commands to run, and the cloud that they tell of."""
