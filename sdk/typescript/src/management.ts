/** The five calls of the management API. They need a login, and register no endpoint. */

import { ApiError, Unreachable } from "./errors.js";
import { Access, type AccessOptions } from "./internal/access.js";
import { camelCase, isObject, parseObject } from "./internal/json.js";
import { tryLater } from "./internal/reconnect.js";
import { isUuid } from "./internal/rules.js";
import { after, onAbort, throwIfAborted } from "./internal/waiting.js";
import type { HttpResponse } from "./network.js";
import type { Abortable, ManagedEndpoint, RevokedEndpoint } from "./types.js";

const TIMEOUT_MS = 15_000;

const CODES: Record<number, string> = {
  400: "invalid_request",
  401: "unauthorized",
  403: "forbidden",
  404: "not_found",
  409: "endpoint_limit_exceeded",
  413: "invalid_request",
};

/** Every call may reject with `ApiError` or `Unreachable`. None is retried. */
export class Management {
  private readonly access: Access;

  constructor(options: AccessOptions) {
    this.access = new Access(options);
  }

  /** Uses this cookie from the next call on. */
  setCookie(cookie: string): void {
    this.access.setCookie(cookie);
  }

  /** Returns all endpoints, including revoked ones. */
  async list(options?: Abortable): Promise<ManagedEndpoint[]> {
    return this.call("GET", "", options);
  }

  async show(machineId: string, options?: Abortable): Promise<ManagedEndpoint> {
    return this.call("GET", pathOf(machineId), options);
  }

  /** Sets the alias. `null` or a blank alias restores the device's own name. */
  async rename(
    machineId: string,
    alias: string | null,
    options?: Abortable,
  ): Promise<ManagedEndpoint> {
    return this.call("PATCH", pathOf(machineId), options, JSON.stringify({ alias }));
  }

  /** Show the user the result's `notice`: the device's login stays valid. */
  async revoke(machineId: string, options?: Abortable): Promise<RevokedEndpoint> {
    return this.call("POST", `${pathOf(machineId)}/revoke`, options);
  }

  async restore(machineId: string, options?: Abortable): Promise<ManagedEndpoint> {
    return this.call("POST", `${pathOf(machineId)}/restore`, options);
  }

  private async call<T>(
    method: string,
    path: string,
    options?: Abortable,
    body?: string,
  ): Promise<T> {
    const response = await this.request(method, path, options?.signal, body);
    const { status } = response;
    if (status === 429 || status >= 500) throw tryLater(response);
    const { data, message } = parseObject(response.body) ?? {};
    if (status === 200 && path && isObject(data)) return camelCase<T>(data);
    if (status === 200 && !path && Array.isArray(data)) return data.map(camelCase) as T;
    // A real bridge never answers 404 for the list.
    if (status !== 200 && typeof message === "string" && (status !== 404 || path)) {
      throw new ApiError(CODES[status] ?? "refused", message, status);
    }
    throw new ApiError("not_a_bridge", `the URL leads to no bridge: HTTP status ${status}`, status);
  }

  private async request(
    method: string,
    path: string,
    signal?: AbortSignal,
    body?: string,
  ): Promise<HttpResponse> {
    throwIfAborted(signal);
    const { network, apiUrl, headers } = this.access;
    const call = new AbortController();
    const cancelTimer = after(TIMEOUT_MS, () => call.abort());
    const stopListening = onAbort(signal, () => call.abort());
    try {
      return await network.request({
        method,
        url: apiUrl + path,
        headers: body ? { ...headers, "Content-Type": "application/json" } : headers,
        body,
        signal: call.signal,
      });
    } catch (error) {
      throwIfAborted(signal);
      const why = call.signal.aborted ? "it did not answer in time" : (error as Error).message;
      throw new Unreachable(`cannot reach the bridge: ${why}`);
    } finally {
      cancelTimer();
      stopListening();
    }
  }
}

function pathOf(machineId: string): string {
  if (!isUuid(machineId)) throw new ApiError("not_found", "a machine id is a hyphenated UUID", 404);
  return `/${machineId}`;
}
