// Prints what each customer has spent.
import pg from "pg";

const db = new pg.Client(process.env.DATABASE_URL);
await db.connect();
const { rows } = await db.query(`
  select name, sum(cents) as cents
  from customers join orders on orders.customer = customers.id
  group by name order by name`);
for (const { name, cents } of rows) console.log(name, cents);
await db.end();
