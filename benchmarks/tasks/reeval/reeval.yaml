budget: {attempts: 10000}
