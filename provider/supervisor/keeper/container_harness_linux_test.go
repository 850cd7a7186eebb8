package keeper

import (
	"crypto/rand"
	"debug/elf"
	"encoding/json"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/opencontainers/runtime-spec/specs-go"

	"github.com/vkubelet/vkubelet/provider/providertest/isolate"
)

// engine is a node with an OCI runtime and a root file system.
type engine struct {
	*node
	// runtime is the command prefix.
	runtime []string
	// tmp is a folder on a tmpfs.
	tmp string
	// detaches has execIn pass --detach.
	detaches bool
}

func withEachRuntime(t *testing.T, test func(*testing.T, *engine)) {
	isolate.Need(t)
	t.Parallel()
	for _, name := range []string{"crun", "runc"} {
		t.Run(name, func(t *testing.T) { test(t, newEngine(t, name)) })
	}
}

func newEngine(t *testing.T, name string) *engine {
	runtime, err := exec.LookPath(name)
	if err != nil {
		isolate.Skip(t, err.Error())
	}
	busybox := staticBusybox(t)
	e := &engine{node: newNode(t), tmp: must(os.MkdirTemp("/run", "keeper"))}
	e.runtime = []string{runtime, "--root", filepath.Join(e.tmp, "state")}
	bin := filepath.Join(e.tmp, "rootfs", "bin")
	check(t, os.MkdirAll(bin, 0o755))
	// A copy that this process wrote could be open in a forked child, and so refuse to run.
	check(t, exec.Command("cp", busybox, bin).Run())
	for applet := range strings.FieldsSeq("sh cat sleep stty seq ls true") {
		check(t, os.Symlink("busybox", filepath.Join(bin, applet)))
	}
	t.Cleanup(func() {
		for _, id := range e.containers() {
			check(t, e.call("delete", "--force", id).Run())
		}
		check(t, os.RemoveAll(e.tmp))
	})
	return e
}

func staticBusybox(t *testing.T) string {
	path, err := exec.LookPath("busybox")
	if err != nil {
		isolate.Skip(t, "install busybox-static: "+err.Error())
	}
	file := must(elf.Open(path))
	defer func() { _ = file.Close() }()
	if file.Section(".interp") != nil {
		isolate.Skip(t, "install busybox-static: "+path+" is linked dynamically")
	}
	return path
}

func (e *engine) call(args ...string) *exec.Cmd {
	return exec.Command(e.runtime[0], slices.Concat(e.runtime[1:], args)...)
}

func (e *engine) containers() []string {
	out, _ := e.call("list", "-q").Output()
	return strings.Fields(string(out))
}

// container runs script as an ordinary user in the node's work folder.
func (e *engine) container(script string, edits ...func(*specs.Spec)) Spec {
	// The ID names a cgroup, which all the tests can see.
	id := rand.Text()
	check(e.t, os.Chmod(e.work, 0o777))
	config := specs.Spec{
		Version: "1.0.2",
		Root:    &specs.Root{Path: filepath.Join(e.tmp, "rootfs")},
		Process: &specs.Process{
			Args: []string{"sh", "-c", script}, Env: []string{"PATH=/bin"}, Cwd: "/work", User: specs.User{UID: 1000, GID: 1000},
		},
		Mounts: []specs.Mount{
			{Destination: "/proc", Type: "proc", Source: "proc"},
			{Destination: "/dev", Type: "tmpfs", Source: "tmpfs", Options: []string{"mode=755"}},
			{Destination: "/dev/pts", Type: "devpts", Source: "devpts", Options: []string{"newinstance", "ptmxmode=0666"}},
			{Destination: "/work", Type: "bind", Source: e.work, Options: []string{"bind"}},
		},
		Linux: &specs.Linux{
			CgroupsPath: "/" + id,
			Namespaces:  []specs.LinuxNamespace{{Type: specs.MountNamespace}, {Type: specs.PIDNamespace}},
		},
	}
	for _, edit := range edits {
		edit(&config)
	}
	bundle := filepath.Join(e.tmp, id, strings.Repeat("long", 30))
	check(e.t, os.MkdirAll(bundle, 0o700))
	check(e.t, os.WriteFile(filepath.Join(bundle, "config.json"), must(json.Marshal(config)), 0o600))
	return Spec{ID: id, Args: e.runtime, Env: []string{testPath}, Bundle: bundle, TTY: config.Process.Terminal, LogPath: e.logPath(id)}
}

func withTerminal(config *specs.Spec) { config.Process.Terminal = true }
func withHostPIDs(config *specs.Spec) { config.Linux.Namespaces = config.Linux.Namespaces[:1] }

// intercept has the runtime's first call of verb run script instead, in the work
// folder and with the real command in "$@".
func (e *engine) intercept(spec Spec, verb, script string) Spec {
	spec.Args = append([]string{"sh", "-c", `
		case " $* " in *" ` + verb + ` "*) mkdir "$0/intercepted" 2>/dev/null && { cd "$0"; ` + script + `; exit; }; esac
		exec "$@"`, e.work}, spec.Args...)
	return spec
}
