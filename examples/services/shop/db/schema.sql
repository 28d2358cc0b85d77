create table customers (id serial primary key, name text not null);
create table orders (id serial primary key, customer int references customers, cents int not null);

insert into customers (name) values ('Ada'), ('Grace');
insert into orders (customer, cents) values (1, 1200), (1, 300);
