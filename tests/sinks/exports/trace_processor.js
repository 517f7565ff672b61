// Runs Perfetto's trace processor, as built for its web page, outside a browser.
// Its requests come on stdin and its replies go to stdout. The argument is the page's folder.
const fs = require("fs");
const vm = require("vm");

const folder = process.argv[2];
const read = (name) => fs.readFileSync(`${folder}/${name}`);
globalThis.self = globalThis;
globalThis.WorkerGlobalScope = class {};
globalThis.location = { href: "engine_bundle.js" };
globalThis.importScripts = () => {};
globalThis.XMLHttpRequest = class {
  open(method, name) { this.response = read(name); }
  send() {}
};
console.log = console.warn;
const requests = new Uint8Array(fs.readFileSync(0));
delete globalThis.process;
vm.runInThisContext(read("engine_bundle.js").toString());

const replies = [];
const port = { postMessage: (reply) => replies.push(reply) };
self.onmessage({ data: port });
setTimeout(() => {
  port.onmessage({ data: requests });
  fs.writeFileSync(1, Buffer.concat(replies));
});
