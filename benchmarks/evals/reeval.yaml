budget: {attempts: 1000}
