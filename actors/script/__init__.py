"""`--script`: taking the training loader out of a user's script, in a rank."""
