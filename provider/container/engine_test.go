//go:build linux

package container

import (
	"os/exec"
	"syscall"
	"testing"

	"github.com/vkubelet/vkubelet/provider/providertest/isolate"
)

func TestCrunKeepsOutOfTmp(t *testing.T) {
	isolate.Need(t)
	program, err := exec.LookPath("crun")
	if err != nil || isWithin(program, "/tmp") {
		t.Skip("crun is not on PATH, or is in the folder that this test covers")
	}
	// A file that comes and goes shows in its folder's time.
	cmd := exec.Command("sh", "-ec", `mount -t tmpfs tmpfs /tmp; touch -d @0 /tmp; "$0" --version >/dev/null; stat -c %Y /tmp`, program)
	cmd.Env, cmd.SysProcAttr = engine{program: program}.environ("/run"), &syscall.SysProcAttr{Unshareflags: syscall.CLONE_NEWNS}
	if out, err := cmd.CombinedOutput(); string(out) != "0\n" {
		t.Errorf("got %q and %v, want /tmp untouched", out, err)
	}
}
