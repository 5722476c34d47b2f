// What E2B's JavaScript SDKs do inside a sandbox. test_javascript.py runs this.
import assert from 'node:assert/strict'
import { randomBytes } from 'node:crypto'
import { Sandbox } from '@e2b/code-interpreter'
import { CommandExitError, FileNotFoundError, TimeoutError } from 'e2b'

const box = await Sandbox.connect(process.argv[2])
const { commands, files, pty } = box

assert.equal((await commands.run('echo $A $PWD', { envs: { A: 'é' } })).stdout, 'é /home/user\n')
await assert.rejects(commands.run('exit 3'), (e) => e instanceof CommandExitError && e.exitCode === 3)
await assert.rejects(commands.run('sleep 999', { timeoutMs: 500 }), TimeoutError)

const cat = await commands.run('cat', { background: true, stdin: true })
assert.ok((await commands.list()).some((each) => each.pid === cat.pid))
await cat.disconnect()
const again = await commands.connect(cat.pid)
await commands.sendStdin(cat.pid, 'hello')
await commands.closeStdin(cat.pid)
assert.equal((await again.wait()).stdout, 'hello')
assert.equal(await commands.kill(cat.pid), false)

const shown = []
const terminal = await pty.create({ cols: 80, rows: 24, onData: (data) => shown.push(data) })
await pty.resize(terminal.pid, { cols: 111, rows: 30 })
await pty.sendInput(terminal.pid, Buffer.from('stty size; exit\n'))
await terminal.wait()
assert.match(Buffer.concat(shown).toString(), /30 111/)

assert.deepEqual([await files.makeDir('d'), await files.makeDir('d')], [true, false])
const created = Promise.withResolvers()
const watch = await files.watchDir('d', created.resolve)
const data = randomBytes(1_500_000)
await files.write('d/big', new Blob([data]), { gzip: true })
assert.equal((await created.promise).name, 'big')
await watch.stop()
assert.ok(data.equals(await files.read('d/big', { format: 'bytes' })))
await files.write([{ path: 'd/é "1"', data: 'one' }, { path: 'd/2', data: '' }])
assert.equal(await files.read('d/é "1"'), 'one')
assert.equal((await files.rename('d/2', 'd/3')).path, '/home/user/d/3')
assert.deepEqual((await files.list('d')).map((each) => each.size), [0, data.length, 3])
await files.remove('d')
await assert.rejects(files.read('d/big'), FileNotFoundError)
await assert.rejects(files.getInfo('d'), FileNotFoundError)

await box.runCode('x = 6')
const cell = await box.runCode('print("é"); x * 7')
assert.deepEqual([cell.logs.stdout, cell.text], [['é\n'], '42'])
const context = await box.createCodeContext({ language: 'javascript' })
assert.equal((await box.runCode('x', { context })).error.name, 'ReferenceError')
await box.removeCodeContext(context)
assert.equal((await box.listCodeContexts()).length, 2)

console.log('done')
