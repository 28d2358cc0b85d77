"""The supervisor is the first process in a sandbox, and does all that the host asks for there.

The host sends these modules as source over the supervisor's stdin. They run on whatever Python the
image has, from 3.8 on, and every attempt waits for them to load. For that reason they import only
what is built in or nearly free, and never asyncio, json, re, enum or typing.

A job is a child process: either a command, or one of the supervisor's own functions. A mark is a
record of the workspace's files at one moment, and a diff compares two marks.
"""
