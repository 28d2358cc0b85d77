FROM node:22-bookworm-slim
WORKDIR /app
COPY package.json .
RUN npm install
COPY report.js .
CMD ["node", "report.js"]
