// Prints the accesses on standard input that its policy does not allow. The argument is where iam-simulate is installed.
import { readFileSync } from "node:fs";
import { createRequire } from "node:module";

const { runSimulation } = createRequire(`${process.argv[2]}/`)("@cloud-copilot/iam-simulate");
const input = readFileSync(0, "utf8");
// The evaluator knows no ARN of a parameter without an account, as AWS's own have.
const { policy, account, accesses } = JSON.parse(input.replaceAll("::parameter/", `:${JSON.parse(input).account}:parameter/`));
for (const { action, resource, context } of accesses) {
  const request = {
    principal: `arn:aws:iam::${account}:role/controller`,
    action,
    resource: { resource, accountId: account },
    contextVariables: { ...context, "aws:PrincipalAccount": account },
  };
  const policies = { identityPolicies: [{ name: "solopod", policy }], serviceControlPolicies: [], resourceControlPolicies: [] };
  let result = await runSimulation({ ...policies, request }, {});
  // IAM judges such an action on no resource.
  if (result.errors?.message === "must.use.wildcard") {
    result = await runSimulation({ ...policies, request: { ...request, resource: { resource: "*", accountId: account } } }, {});
  }
  if (result.overallResult !== "Allowed") {
    console.log(action, resource, JSON.stringify(context), JSON.stringify(result.errors ?? result.overallResult));
  }
}
