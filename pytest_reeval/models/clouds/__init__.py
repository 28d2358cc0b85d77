"""Calling models on Amazon Bedrock, Vertex AI and Azure.

Agents and judges write each API's ordinary requests, with a model's ordinary name. The transport
has a cloud's adapter rewrite each request and authorise it just before it is sent.
"""
