// A user's program, on the types that openapi-typescript generates into api.ts.
import createClient from "openapi-fetch";
import type { components, paths } from "./api.js";

type Schemas = components["schemas"];

export async function run(baseUrl: string, cookie: string) {
  const client = createClient<paths>({ baseUrl, headers: { cookie } });
  const list = await client.GET("/api/v1/endpoints");
  if (list.error) {
    const code: Schemas["ErrorCode"] = list.error.code;
    return { code, message: list.error.message };
  }
  const endpoint: Schemas["ManagedEndpoint"] = list.data.data[0];
  const platform: "macos" | "windows" | "linux" | "ios" | "android" = endpoint.platform;
  const status: "active" | "revoked" = endpoint.status;
  const params = { path: { machine_id: endpoint.machine_id } };

  const one = "/api/v1/endpoints/{machine_id}";
  const renamed = await client.PATCH(one, { params, body: { alias: "Mine" } });
  const refused = await client.PATCH(one, { params, body: { alias: "a\nb" } });
  const revoked = await client.POST("/api/v1/endpoints/{machine_id}/revoke", { params });
  const restored = await client.POST("/api/v1/endpoints/{machine_id}/restore", { params });
  const unknown = await client.GET(one, { params: { path: { machine_id: "none" } } });
  // @ts-expect-error: no failure has the code of a success.
  unknown.error?.code === 0;

  return {
    platform,
    statuses: [status, revoked.data?.data.status, restored.data?.data.status],
    alias: renamed.data?.data.alias,
    hasNotice: Boolean(revoked.data?.data.notice),
    codes: [refused.error?.code, unknown.error?.code],
  };
}
