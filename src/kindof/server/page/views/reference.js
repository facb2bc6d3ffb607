// The API view: renders the server's OpenAPI document.

import { h } from "../dom.js";
import { state } from "../state/store.js";
import { renderHeading } from "./components.js";

export function renderView() {
  const { paths, security } = state.openApi;
  const operations = Object.entries(paths).flatMap(([path, methods]) =>
    Object.entries(methods).map(([method, operation]) => ({ path, method, ...operation })),
  );
  const sections = [...new Set(operations.map(({ tags }) => tags[0]))].map((tag) =>
    h("div.card.padded", {}, h("h2", {}, tag), operations.filter(({ tags }) => tags[0] === tag).map(renderOperation)),
  );
  const link = h("a.button", { href: "openapi.json" }, "openapi.json");
  const command = security ? 'curl -H "Authorization: Bearer $KINDOF_TOKEN"' : "curl";
  const fields = ["-F image=@street.jpg", ...(state.model.prompts ? ["-F image=@tank.jpg -F text=penguin,jellyfish"] : [])];
  const examples = fields.map((field) => `${command} ${field} ${new URL("predict", location)}`).join("\n");
  const heading = renderHeading("HTTP API", "Every function of this page is available over HTTP.", link);
  return h("div.column", {}, h("div.card.padded", {}, heading, h("pre", {}, examples)), sections);
}

const resolveSchema = (schema) => (schema.$ref ? state.openApi.components.schemas[schema.$ref.split("/").at(-1)] : schema);
const renderText = (text = "") => text.split("`").map((part, index) => (index % 2 ? h("code", {}, part) : part));
const getSchema = (message) => Object.values(message?.content ?? {})[0]?.schema;

function formatType(schema) {
  const { anyOf, enum: values, type, items, prefixItems, format } = resolveSchema(schema);
  if (anyOf) return anyOf.map(formatType).join(" | ");
  if (values) return values.join(" | ");
  if (type === "array") return prefixItems ? `[${prefixItems.map(formatType).join(", ")}]` : `${formatType(items)}[]`;
  return format === "binary" ? "file" : (type ?? "any");
}

const renderField = (name, type, description) => h("li", {}, h("code", {}, name), h("small", {}, type), h("span", {}, renderText(description)));

/** Render the properties of `schema` recursively, with dotted names for nested ones. */
function renderFields(schema, prefix = "") {
  const { anyOf, items, properties = {} } = resolveSchema(schema ?? {});
  if (anyOf || items) return renderFields(anyOf?.[0] ?? items, prefix);
  return Object.entries(properties).flatMap(([name, property]) => [
    renderField(prefix + name, formatType(property), property.description),
    ...renderFields(property, `${prefix}${name}.`),
  ]);
}

function renderOperation({ path, method, description, parameters = [], requestBody, responses }) {
  const sections = {
    Parameters: parameters.map(({ name, schema, description }) => renderField(name, formatType(schema), description)),
    Body: renderFields(getSchema(requestBody)),
    Response: renderFields(getSchema(responses[200] ?? responses[202])),
    Errors: Object.entries(responses)
      .filter(([status]) => !status.startsWith("2"))
      .map(([status, { description }]) => renderField(status, "", description)),
  };
  return h(
    "details.operation",
    { open: path === "/predict" },
    h("summary", {}, h("span.badge", {}, method.toUpperCase()), h("code", {}, path), h("span", {}, renderText(description))),
    Object.entries(sections).flatMap(([title, rows]) => (rows.length ? [h("h3", {}, title), h("ul.fields", {}, rows)] : [])),
  );
}
