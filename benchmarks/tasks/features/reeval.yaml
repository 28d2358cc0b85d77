sandbox: {kind: fake}
harness: {kind: fake, files: {greet.txt: Hello}}
budget: {attempts: 10000}
concurrency: 4
record: manual
