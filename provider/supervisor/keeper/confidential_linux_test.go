package keeper

import (
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/opencontainers/runtime-spec/specs-go"

	"github.com/vkubelet/vkubelet/provider"
)

const canary = "hunter2"

// wantWithheld looks through the task's state and log, and all of the keeper's files.
func (n *node) wantWithheld(id, cause string) {
	n.t.Helper()
	told := n.exited(id).StartError + n.output(id, provider.Stderr) + n.output(id, provider.Stdout)
	if strings.Contains(told, canary) || !strings.Contains(told, cause+" (the details are withheld") {
		n.t.Errorf("got %.300q, want only the cause %q", told, cause)
	}
	check(n.t, filepath.WalkDir(n.store.Dir, func(path string, entry fs.DirEntry, err error) error {
		if err == nil && entry.Type().IsRegular() && strings.Contains(string(must(os.ReadFile(path))), canary) {
			n.t.Errorf("%s holds the secret", path)
		}
		return err
	}))
}

// badPrograms makes some in the work folder, and returns why each does not run.
func (n *node) badPrograms(workDir string) map[string]string {
	// Files that this process wrote could be open in a forked child, and so refuse to run.
	script := exec.Command("sh", "-c", `echo junk >$0.junk; echo '#!/absent' >$0.script; chmod 755 $0.*`, canary)
	script.Dir = n.work
	check(n.t, script.Run())
	return map[string]string{
		"psql --password " + canary:        "no such file or directory",
		workDir + "/" + canary + ".junk":   "exec format error",
		workDir + "/" + canary + ".script": "no such file or directory",
	}
}

func TestConfidentialProgramIsNeverQuoted(t *testing.T) {
	n := newNode(t)
	for program, cause := range n.badPrograms(n.work) {
		spec := n.spec("a", program)
		spec.Confidential = true
		// Without the client's mark, the keeper is on its own.
		check(t, n.call(t.Context(), Request{Op: OpStart, ID: spec.ID, Task: spec.taskRequest()}))
		n.wantWithheld("a", cause)
		check(t, n.Remove(t.Context(), "a"))

		// An older keeper ignores the field.
		spec.Confidential = false
		check(t, n.store.Task("a").markConfidential())
		n.start(spec)
		n.wantWithheld("a", cause)
		check(t, n.Remove(t.Context(), "a"))
	}
}

func TestConfidentialContainerIsNeverQuoted(t *testing.T) {
	withEachRuntime(t, func(t *testing.T, e *engine) {
		for program, cause := range e.badPrograms("/work") {
			for _, terminal := range []bool{false, true} {
				spec := e.container("", func(c *specs.Spec) { c.Process.Args, c.Process.Terminal = []string{program}, terminal })
				spec.Confidential = true
				e.start(spec)
				e.wantWithheld(spec.ID, cause)
			}
		}
		spec := e.container("echo own: words >&2")
		spec.Confidential = true
		e.start(spec)
		e.wantExit(spec.ID, 0)
		wantText(t, e.output(spec.ID, provider.Stderr), "own: words\n")
	})
}
