import { Machine } from "./machine.js";
import { type Abortable, type Options, type Schemas, Transport } from "./transport.js";

/** Where machines come from. Every call throws a FirecellError if it cannot be carried out. */
export class Firecell {
  readonly #transport: Transport;

  /** `url` is the origin of a `firecell serve`, and `token` decides the tenant. */
  constructor(url: string, { token }: { token?: string | undefined } = {}) {
    this.#transport = new Transport(url, token);
  }

  async create({ signal, ...given }: Options<"create_isolated_machine"> = {}): Promise<Machine> {
    const { machine } = await this.#transport.call("post", "/v1/machines", given, { signal });
    return new Machine(this.#transport, machine);
  }

  /** A machine that exists. */
  async get(name: string, options?: Abortable): Promise<Machine> {
    const machine = new Machine(this.#transport, name);
    await machine.info(options);
    return machine;
  }

  /** With `labels`, only those that have them all. */
  async machines({
    signal,
    labels,
  }: Abortable & Pick<Options<"create_isolated_machine">, "labels"> = {}): Promise<Machine[]> {
    const given = labels ? { labels: JSON.stringify(labels) } : {};
    const { machines } = await this.#transport.call("get", "/v1/machines", given, { signal });
    return machines.map(({ machine }) => new Machine(this.#transport, machine));
  }

  async snapshots(options?: Abortable): Promise<Schemas["SnapshotInfo"][]> {
    return (await this.#transport.call("get", "/v1/snapshots", {}, options)).snapshots;
  }

  async deleteSnapshot(name: string, options?: Abortable): Promise<void> {
    await this.#transport.call("delete", "/v1/snapshots/{name}", { name }, options);
  }
}
