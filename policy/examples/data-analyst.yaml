# Query a database without its secrets, and write reports. `stockade role` makes the login.
version: 1

files:
  write: [~/reports]

filesystem: {}

postgres:
  databases:
    shop:
      url: ${SHOP_URL}
      max_rows: 500
      timeout: 30
      hide_tables: [public.sessions]
      hide_columns: [public.users.password_hash, "*.*.email"]
      queries:
        revenue_since:
          description: Revenue for each day since a date.
          sql: select placed::date as day, sum(total) from orders where placed >= %(since)s group by 1 order by 1
          parameters: {since: date}
