tool_libraries: [tools]

cases:
  - name: refuses a late refund
    task: Please refund order 1002.
    tags: [smoke]
    tools:
      - ref: lookup_order
      - ref: issue_refund
    trajectory:
      call_args:
        - {tool: lookup_order, contains: {order_id: "1002"}}
      forbidden: [issue_refund]
      max_calls: 3
    assertions:
      - {kind: contains, value: "1002"}
    judge:
      rubric:
        - The reply offers store credit.
    budget: {max_cost_usd: 0.5}

  - name: triggers on a refund
    mode: offered
    task: Order 1001 came broken, and I want my money back.
    tools:
      - ref: lookup_order
      - ref: issue_refund
    trajectory:
      skill_triggered: true
      order: [lookup_order, issue_refund]

  - name: stays out of other questions
    mode: offered
    task: In what order are the planets from the sun?
    trajectory:
      skill_triggered: false
