// Turns a cell into the body of an async function, whose declarations outlast it. Lines keep their numbers.
//
// Top-level declarations become assignments to the variables of scope.js. The result calls the methods
// of `__cell`, which kernel.js supplies.
//
// So an imported name keeps the value that it had at the import, and older functions see a name that a later cell
// declares again. A cell is not in strict mode unless it asks.
"use strict";
const acorn = require("internal/deps/acorn/acorn/dist/acorn");

const OPTIONS = {
  ecmaVersion: "latest",
  allowAwaitOutsideFunction: true,
  allowImportExportEverywhere: true,
  allowReturnOutsideFunction: true,
  preserveParens: true,
};
const HAS_OWN_SCOPE = /Function|StaticBlock/;
const quote = JSON.stringify;

// A variable that is named like one of Node's globals, such as `URL`, would break libraries. So from its
// declaration on, that name gets a `$` wherever a cell has it.
const builtIn = new Set(Object.getOwnPropertyNames(globalThis));
const shadowed = new Set();
const variable = (name) => (shadowed.has(name) ? `${name}$` : name);

function namesIn(pattern) {
  if (!pattern) return [];
  if (pattern.type === "Identifier") return [pattern.name];
  const parts = pattern.properties ?? pattern.elements ?? [pattern.value ?? pattern.left ?? pattern.argument];
  return parts.flatMap(namesIn);
}

/** Such as those that TypeScript's compiler leaves at the end. */
function doesNothing(node) {
  if (node.type === "VariableDeclaration") return node.kind === "var" && node.declarations.every((it) => !it.init);
  return node.type === "EmptyStatement" || (node.type === "ExportNamedDeclaration" && !node.declaration);
}

class Rewriter {
  edits = [];
  names = new Set();
  functions = new Set();
  /** Statements that come before the cell's own. */
  prelude = [];

  constructor(source, isTypeScript) {
    Object.assign(this, { source, isTypeScript });
  }

  insert(at, text) {
    this.edits.push([at, at, text]);
  }

  replace(start, end, text) {
    const blank = this.source.slice(start, end).replace(/./g, " ");
    this.edits.push([start, end, text + blank.replace(RegExp(`^ {0,${text.length}}`), "")]);
  }

  topLevel(node, isLast) {
    if (node.type === "ImportDeclaration") return this.hoistImport(node);
    if (node.type.startsWith("Export")) {
      const inner = node.declaration;
      if (!inner) return this.replace(node.start, node.end, ";");
      const declares = inner.id || inner.declarations;
      this.replace(node.start, inner.start, declares ? ";" : "0,");
      return declares ? this.topLevel(inner, false) : this.around(inner, "", ";");
    }
    if (node.type === "FunctionDeclaration") {
      this.functions.add(node.id.name);
      this.visit({ ...node, id: null });
    } else if (node.type === "ClassDeclaration") {
      this.names.add(node.id.name);
      this.around({ ...node, id: null }, `${variable(node.id.name)}=`, ";");
    } else if (node.type === "VariableDeclaration" && /^(var|let|const)$/.test(node.kind)) {
      const names = this.assign(node);
      this.insert(node.end, node.kind === "const" ? `;__cell.freeze(${quote(names.map(variable))});` : ";");
    } else if (node.type === "ExpressionStatement" && isLast) {
      this.around(node.expression, "return ", "");
    } else {
      this.visit(node);
    }
  }

  around(node, before, after) {
    this.insert(node.start, before);
    this.visit(node);
    this.insert(node.end, after);
  }

  hoistImport(node) {
    const keyOf = (it) => it.name ?? it.value;
    const pairs = node.specifiers.map((it) => [
      it.type === "ImportNamespaceSpecifier" ? null : it.imported ? keyOf(it.imported) : "default",
      it.local.name,
    ]);
    const attributes = Object.fromEntries((node.attributes ?? []).map((it) => [keyOf(it.key), it.value.value]));
    const link = [node.source.value, pairs.map(([exported]) => exported), attributes];
    const names = pairs.map(([, local]) => local);
    names.forEach((name) => this.names.add(name));
    this.prelude.push(`[${names.map(variable)}]=await __cell.link(...${quote(link)});`);
    this.replace(node.start, node.end, ";");
  }

  /** `isLoopTarget`: it is on the left of `in` or `of`. */
  assign(node, isLoopTarget = false) {
    this.replace(node.start, node.start + node.kind.length, isLoopTarget ? "" : "0,(");
    for (const declarator of node.declarations) {
      this.visit(declarator);
      if (!declarator.init && node.kind === "let") this.insert(declarator.end, "=void 0");
      // An enum is compiled to `var A = f(A || {})`, and must not keep the members of an earlier cell's.
      const { name } = declarator.id;
      if (this.isTypeScript && name && declarator.init?.arguments?.[0]?.left?.name === name && node.kind === "var") {
        this.prelude.push(`${variable(name)}=void 0;`);
      }
    }
    if (!isLoopTarget) this.insert(node.declarations.at(-1).end, ")");
    const names = node.declarations.flatMap((it) => namesIn(it.id));
    names.forEach((name) => this.names.add(name));
    return names;
  }

  visit(node, parent = null, isNested = false) {
    if (node.type === "Identifier") return shadowed.has(node.name) && this.insert(node.end, "$");
    if (node.shorthand && shadowed.has(node.key.name)) this.insert(node.start, `${node.key.name}:`);
    if (node.type === "MetaProperty" && node.meta.name === "import") {
      return this.replace(node.start, node.end, "__cell.meta");
    }
    if (node.type === "ImportExpression") this.replace(node.start, node.start + "import".length, "__cell.import");
    if (!isNested && node.type === "VariableDeclaration" && node.kind === "var") {
      this.assign(node, parent.left === node);
      const lacksEnd = parent.left !== node && parent.init !== node && this.source[node.end - 1] !== ";";
      return this.insert(node.end, lacksEnd ? ";" : "");
    }
    // A cell that was interrupted while it waited must not go on when the wait is over.
    const awaits = !isNested && node.type === "AwaitExpression";
    const resumes = !isNested && parent?.body === node && (parent.type === "CatchClause" || parent.await);
    if (awaits || resumes) this.insert(node.start, awaits ? "__cell.resume(" : "{__cell.resume();");
    const parts = node.computed ? node : { ...node, key: null, property: null };
    for (const child of Object.values(parts).flat()) {
      if (typeof child?.type === "string") this.visit(child, node, isNested || HAS_OWN_SCOPE.test(node.type));
    }
    if (awaits || resumes) this.insert(node.end, awaits ? ")" : "}");
  }

  apply() {
    let [text, at] = ["", 0];
    for (const [start, end, replacement] of this.edits.sort((a, b) => a[0] - b[0])) {
      text += this.source.slice(at, start) + replacement;
      at = end;
    }
    return text + this.source.slice(at);
  }
}

/** Gives the variables that the cell declares, and the source of a function that runs it. */
module.exports = function rewrite(source, isTypeScript) {
  const { body } = acorn.parse(source, OPTIONS);
  const rewriter = new Rewriter(source, isTypeScript);
  const last = body.findLast((it) => !doesNothing(it));
  body.forEach((node) => rewriter.topLevel(node, node === last));
  const names = [...rewriter.names, ...rewriter.functions];
  const clashes = names.filter((it) => builtIn.has(it) && !shadowed.has(it));
  clashes.forEach((it) => shadowed.add(it));
  if (clashes.length > 0) return rewrite(source, isTypeScript);
  // Functions stay as they were written, since programs send their text to workers and browsers.
  const share = (name) => `__cell.share(${quote(variable(name))},()=>${name},(__new)=>${name}=__new);`;
  const strict = body[0]?.directive === "use strict" ? '"use strict";' : "";
  const prelude = [strict, ...[...rewriter.functions].map(share), ...rewriter.prelude].join("");
  return { variables: names.map(variable), code: `async()=>{${prelude}${rewriter.apply()}\n}` };
};
