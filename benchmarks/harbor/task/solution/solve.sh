#!/bin/sh
sleep "$SLEEP"; cat a.txt b.txt c.txt > all.txt
