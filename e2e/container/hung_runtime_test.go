package container

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"testing"

	"github.com/vkubelet/vkubelet/e2e/expect"
)

func TestHungRuntimeEndsWithAKilledAgent(t *testing.T) {
	t.Parallel()
	crun, err := exec.LookPath("crun")
	expect.NoError(t, err)
	n := newNode(t)
	// The first delete makes a temporary file as crun does, notes its PID, and hangs.
	wrapper := n.write("crun", fmt.Sprintf(`#!/bin/sh
case " $* " in *" delete "*) [ -e %[1]q ] || { : >"$_LIBCONTAINER_STATEDIR/crun.abcdef"; echo $$ >%[1]q; exec sleep 600; }; esac
exec %[2]q "$@"`, n.Scratch("hung"), crun))
	expect.NoError(t, os.Chmod(wrapper, 0o755))
	n.Env = append(n.Env, "VKUBELET_OCI_RUNTIME="+wrapper)
	n.Start()
	pod := n.Run(n.pod(idle))
	n.Delete(pod)
	hung := n.PID("hung")

	n.Kill()
	n.AwaitDeath(hung)
	n.Start()
	n.AwaitGone(pod)
	left, err := filepath.Glob(filepath.Join(n.StateDir(), "run", "crun.*"))
	expect.NoError(t, err)
	expect.Equal(t, "what the killed call left", len(left), 0)
}
