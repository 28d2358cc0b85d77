#!/bin/sh
# Makes the repository demo/, whose branch "rename" renames a function and forgets the README.
set -e
git init -q -b main "$(dirname "$0")/demo"
cd "$(dirname "$0")/demo"

commit() {
    git add .
    git -c user.name=demo -c user.email=demo@example.com -c commit.gpgsign=false commit -qm "$1"
}

printf 'def greet(name):\n    return f"Hello, {name}!"\n' > greeter.py
printf 'Usage:\n\n    from greeter import greet\n    print(greet("Ada"))\n' > README.md
commit "Add the greeter"

git switch -qc rename
printf 'def welcome(name):\n    return f"Hello, {name}!"\n' > greeter.py
commit "Rename greet to welcome"
