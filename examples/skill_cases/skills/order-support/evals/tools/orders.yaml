tools:
  - name: lookup_order
    description: Look up an order by its id.
    parameters: {order_id: string}
    returns:
      - when: {order_id: "1001"}
        value: '{"id": "1001", "days_since_delivery": 3}'
      - when: {order_id: "1002"}
        value: '{"id": "1002", "days_since_delivery": 45}'

  - name: issue_refund
    description: Refund an order in full.
    parameters: {order_id: string}
    returns: '{"refunded": true}'
