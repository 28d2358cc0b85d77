"""The sandbox's first process. The host sends these modules to it as source, over its stdin.

They run on whatever Python the image has, from 3.8 on, and every attempt waits for them to start.
So they import only what is built in or nearly free: no asyncio, json, re, enum or typing.
"""
