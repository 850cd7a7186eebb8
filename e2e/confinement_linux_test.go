package e2e

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"unsafe"

	"golang.org/x/net/bpf"
	"golang.org/x/sys/unix"
	v1 "k8s.io/api/core/v1"

	"github.com/vkubelet/vkubelet/e2e/expect"
	"github.com/vkubelet/vkubelet/e2e/harness"
)

// deny has the calling thread and its descendants see a host with no user namespaces,
// as Ubuntu 24.04's ordinary users do, and perhaps with no Landlock either.
func deny(landlock bool) error {
	noLandlock := uint32(unix.SECCOMP_RET_ALLOW)
	if landlock {
		noLandlock = unix.SECCOMP_RET_ERRNO | uint32(unix.ENOSYS)
	}
	program, err := bpf.Assemble([]bpf.Instruction{
		bpf.LoadAbsolute{Off: 0, Size: 4},
		bpf.JumpIf{Cond: bpf.JumpEqual, Val: unix.SYS_LANDLOCK_CREATE_RULESET, SkipFalse: 1},
		bpf.RetConstant{Val: noLandlock},
		bpf.JumpIf{Cond: bpf.JumpEqual, Val: unix.SYS_CLONE, SkipFalse: 3},
		bpf.LoadAbsolute{Off: 16, Size: 4},
		bpf.JumpIf{Cond: bpf.JumpBitsSet, Val: unix.CLONE_NEWUSER, SkipFalse: 1},
		bpf.RetConstant{Val: unix.SECCOMP_RET_ERRNO | uint32(unix.EPERM)},
		bpf.RetConstant{Val: unix.SECCOMP_RET_ALLOW},
	})
	if err != nil {
		return err
	}
	filter := unix.SockFprog{Len: uint16(len(program)), Filter: (*unix.SockFilter)(unsafe.Pointer(&program[0]))}
	return errors.Join(
		unix.Prctl(unix.PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0),
		unix.Prctl(unix.PR_SET_SECCOMP, unix.SECCOMP_MODE_FILTER, uintptr(unsafe.Pointer(&filter)), 0, 0))
}

// confiningNode has an ordinary user, whose home holds its credentials and its state.
func confiningNode(t *testing.T) *harness.Node {
	t.Helper()
	needRoot(t)
	n := harness.NewNode(t, "VKUBELET_PROCESS_UNCONFINED=")
	n.Env = append(n.Env, "HOME="+n.Dir)
	dropRoot(n)
	if err := checkBothMethods(n.User); err != nil && os.Getenv("E2E_REQUIRE_CONTAINERS") == "" {
		t.Skip(err)
	}
	return n
}

func checkBothMethods(user *syscall.Credential) error {
	if abi, _, errno := unix.Syscall(unix.SYS_LANDLOCK_CREATE_RULESET, 0, 0, unix.LANDLOCK_CREATE_RULESET_VERSION); errno != 0 || abi < 3 {
		return errors.New("the kernel lacks Landlock's ABI 3")
	}
	cmd := exec.Command("unshare", "--map-root-user", "--mount", "true")
	cmd.SysProcAttr = &syscall.SysProcAttr{Credential: user}
	if err := cmd.Run(); err != nil {
		return fmt.Errorf("an ordinary user gets no user namespace: %w", err)
	}
	return nil
}

func TestConfinedPods(t *testing.T) {
	t.Parallel()
	for method, restrict := range map[string]func() error{"namespaces": nil, "landlock": func() error { return deny(false) }} {
		t.Run(method, func(t *testing.T) {
			t.Parallel()
			n := confiningNode(t)
			n.Restrict = restrict
			n.Start()
			n.AwaitLog("method=" + method)
			n.SetSecret("secret", map[string]string{"key": "hidden"})
			owner := n.Pod("owner", `trap 'echo hung up' HUP; echo $$ >pid; echo $$ "$(readlink -f secret/key)" ready >/dev/stdout; idle`)
			harness.Mount(owner, "secret", harness.SecretVolume("secret"))
			owner = n.Run(owner)
			facts := strings.Fields(n.AwaitLogs(owner, "ready"))

			t.Run("a neighbour reaches nothing", func(t *testing.T) { checkNeighbour(n.In(t), facts[0], facts[1]) })
			t.Run("System V objects end with their pod", func(t *testing.T) { checkIPC(n.In(t), owner) })
			t.Run("a failed start is told", func(t *testing.T) { checkStartError(n.In(t), owner) })
			t.Run("an exec has a terminal", func(t *testing.T) {
				shown := harness.UseTerminal(t, n.Command("exec", "-it", owner.Name, "--", "sh", "-c", harness.TerminalScript))
				expect.Contains(t, "the terminal", shown, "on /dev/")
			})

			// The launchers need neither the agent nor the keeper.
			n.Kubectl("exec", owner.Name, "--", "sh", "-c",
				`(until [ -e go ]; do sleep 0.1; done; chmod 600 pid && kill -HUP "$(cat pid)") >/dev/null 2>&1 &`)
			n.Kill()
			n.Start()
			expect.Equal(t, "the Secret", n.Kubectl("exec", owner.Name, "--", "sh", "-c", "touch go; ! chmod 777 secret/key 2>/dev/null && cat secret/key"), "hidden")
			n.AwaitLogs(owner, "hung up")
			n.Delete(owner)
			expect.Equal(t, "ending", endingOf(n.AwaitGone(owner)), "Error 143")
			awaitNoTraces(n, owner)
		})
	}
}

func checkNeighbour(n *harness.Node, ownerPID, ownerSecret string) {
	keeperPID, err := os.ReadFile(filepath.Join(n.StateDir(), "keeper", "lock"))
	expect.NoError(n.T, err)
	script := fmt.Sprintf(`exec 2>/dev/null
		for path in %q %q %q %q; do
			[ "$(head -c1 "$path" | wc -c)" = 0 ] || echo read "$path"
			chmod u+w "$path" && echo changed "$path"
		done
		touch %q && echo wrote at home
		for pid in %d %s %s; do kill -0 "$pid" && echo signalled "$pid"; done
		touch own "$(mktemp)" && echo done`,
		n.Kubeconfig(), n.Binary, ownerSecret, filepath.Join(n.StateDir(), "agent.json"),
		filepath.Join(n.Dir, "new"), n.AgentPID(), strings.TrimSpace(string(keeperPID)), ownerPID)
	expect.Equal(n.T, "output", n.Output(n.Pod("neighbour", script)), "done\n")
}

func checkIPC(n *harness.Node, running *v1.Pod) {
	const makeOneOfEach = `ipcmk --shmem 4096; ipcmk --semaphore 1; ipcmk --queue`
	awaitCount := func(want int) {
		expect.Eventually(n.T, fmt.Sprint(want, " objects of the user"), func(context.Context) error {
			table, err := exec.Command("ipcs").Output()
			if count := strings.Count(string(table), fmt.Sprint(n.User.Uid)); err == nil && count != want {
				return fmt.Errorf("the host has:\n%s", table)
			}
			return err
		})
	}
	n.Kubectl("exec", running.Name, "--", "sh", "-ec", makeOneOfEach)
	pod := n.Run(n.Pod("litter", makeOneOfEach+"; "+harness.Idle))
	awaitCount(6)
	n.Delete(pod)
	n.AwaitGone(pod)
	awaitCount(3)
}

func checkStartError(n *harness.Node, running *v1.Pod) {
	const reason = `exec: "absent": executable file not found in $PATH`
	pod := n.Pod("absent", "")
	harness.MainOf(pod).Command = []string{"absent"}
	ended := harness.StatusOf(n.Await(n.Create(pod), "finish", harness.Finished), "main").State.Terminated
	expect.Equal(n.T, "ending", fmt.Sprint(ended.Reason, " ", ended.ExitCode, " ", ended.Message), "StartError 128 "+reason)
	if output, err := n.Command("exec", running.Name, "--", "absent").CombinedOutput(); err == nil || !strings.Contains(string(output), reason) {
		n.T.Errorf("the exec ended with %v: %s", err, output)
	}
}

func TestConfinedPodWaitsWhileTheBinaryIsAway(t *testing.T) {
	t.Parallel()
	n := confiningNode(t)
	binary := filepath.Join(n.Dir, "vkubelet")
	expect.NoError(t, exec.Command("install", n.Binary, binary).Run())
	n.Binary = binary
	n.Start()
	expect.NoError(t, os.Rename(binary, binary+".away"))
	pod := n.Create(n.Pod("late", "echo ran"))
	n.AwaitEvent(pod, "Failed")
	expect.NoError(t, os.Rename(binary+".away", binary))
	expect.Equal(t, "phase", n.Await(pod, "finish", harness.Finished).Status.Phase, v1.PodSucceeded)
}

func TestAgentThatCannotConfineNamesTheWaysOut(t *testing.T) {
	t.Parallel()
	n := confiningNode(t)
	n.Restrict = func() error { return deny(true) }
	n.RefusesToStart(2, "user namespace", "Landlock", "as root", "VKUBELET_PROCESS_UNCONFINED=true")

	n.Env = append(n.Env, "VKUBELET_PROCESS_UNCONFINED=true")
	n.Start()
	n.AwaitLog("pods are not confined")
	pod := n.Run(n.Pod("free", harness.Idle))
	n.AwaitEvent(pod, "UserHasNoName")

	n.Stop()
	n.Env, n.Restrict = append(n.Env, "VKUBELET_PROCESS_UNCONFINED=false"), nil
	n.Start()
	n.AwaitEvent(pod, "NotConfined")
}

func TestProcessUserHasANameAndAHome(t *testing.T) {
	t.Parallel()
	needRoot(t)
	script := `[ "$(getent passwd "$(whoami)" | cut -d: -f6)" = "$HOME" ] && id -gn >/dev/null`
	if _, err := exec.LookPath("ssh"); err == nil {
		script += " && ssh -G localhost >/dev/null 2>&1"
	}
	for name, n := range map[string]*harness.Node{"root": harness.NewNode(t), "confining": confiningNode(t)} {
		n.Start()
		pod := n.Run(n.Pod(strings.Repeat("a", 62)+"-cut", script+` && echo "$HOSTNAME" named; `+harness.Idle))
		expect.Equal(t, name+" HOSTNAME", n.AwaitLogs(pod, "named"), strings.Repeat("a", 62)+" named\n")
		n.Kubectl("exec", pod.Name, "--", "sh", "-c", script)
	}
}
