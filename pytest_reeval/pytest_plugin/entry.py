"""The module that every pytest run loads."""
