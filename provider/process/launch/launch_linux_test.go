package launch

import (
	"errors"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/creack/pty"
	"golang.org/x/sys/unix"

	"github.com/vkubelet/vkubelet/provider/process/confine"
)

func TestConfinedProcessKeepsToItsFiles(t *testing.T) {
	eachMethod(t, func(h *host) {
		secret := []string{h.path("kubeconfig"), h.path("state/pki/key"), h.path("state/theirs/secret"), h.path(".ssh/id"), h.path("private"), h.path("bin/agent")}
		readOnly := []string{h.path("notes"), h.path(".tools/tool"), h.path("state/settings/file")}
		must(h.T, os.Symlink(h.path("kubeconfig"), h.path("state/own/lure")))
		h.expect(
			slices.Concat(
				each("read", readOnly...), each("read", "/etc/passwd", "/proc/self/status", h.path("bin")), each("write", "/dev/null"),
				each("write read truncate chmod fchmod chown touch", "new", h.path("state/own/file")), each("remove", "new"),
			),
			slices.Concat(
				each("read", secret...), each("read", h.path("state/pki")), each("read chmod", "lure"), each("link", secret[0]),
				each("write", h.path("new"), h.path(".profile"), h.path("state/new")), each("fchmod", readOnly...),
				each("chmod chown touch setxattr truncate write remove", slices.Concat(secret, readOnly)...),
			))
	})
}

func TestReplacedSecretStaysHidden(t *testing.T) {
	eachMethod(t, func(h *host) {
		cmd, _ := h.launcher("pod", "/bin/sh", "-c", `echo ready; until [ -e go ]; do sleep 0.01; done; ! cat "$0" 2>/dev/null`, h.path("kubeconfig"))
		h.start(cmd)
		must(h.T, os.WriteFile(h.path("renewed"), nil, 0o644))
		must(h.T, os.Rename(h.path("renewed"), h.path("kubeconfig")))
		must(h.T, os.WriteFile(h.path("state/own/go"), nil, 0o644))
		must(h.T, cmd.Wait())
	})
}

func TestSecretsStayHiddenUnderABindMount(t *testing.T) {
	if os.Geteuid() != 0 {
		t.Skip("a bind mount needs root")
	}
	eachMethod(t, func(h *host) {
		// The namespace is this thread's alone, and ends with it.
		runtime.LockOSThread()
		must(h.T, unix.Unshare(unix.CLONE_NEWNS))
		must(h.T, unix.Mount("", "/", "", unix.MS_REC|unix.MS_PRIVATE, ""))
		for alias, source := range map[string]string{"export": ".", "keys": "state/pki"} {
			must(h.T, os.Mkdir(h.path(alias), 0o755))
			must(h.T, unix.Mount(h.path(source), h.path(alias), "", unix.MS_BIND, ""))
			defer func() { must(h.T, unix.Unmount(h.path(alias), unix.MNT_DETACH)) }()
		}
		h.expect(each("read", h.path("export/notes")), each("read",
			h.path("export/kubeconfig"), h.path("export/state/theirs/secret"), h.path("export/.ssh/id"), h.path("keys/key")))
	})
}

func TestConfinedProcessReachesOnlyItsPodsProcesses(t *testing.T) {
	eachMethod(t, func(h *host) {
		serve := []string{h.path("helper"), "serve"}
		sidecar, _ := h.launcher("pod", serve...)
		neighbour, _ := h.launcher("other", serve...)
		own, agent, other := h.start(sidecar), h.start(h.asUser(serve...)), h.start(neighbour)
		launcher := fmt.Sprint(sidecar.Process.Pid)
		const verbs = "kill tgkill pidfd setown prlimit renice"
		h.expect(
			slices.Concat(each(verbs, own), each("kill", "-"+own, "0")),
			slices.Concat(
				each(verbs, agent, other, launcher), each("kill", "-"+agent, "-"+other, "-1"),
				each("read", "/proc/"+agent+"/environ", "/proc/"+other+"/environ", "/proc/"+launcher+"/mem", "/proc/"+agent+"/root"+h.path("kubeconfig")),
				each("trace", agent, other),
			))
	})
}

func TestUsersTerminalCannotBeMadeToKill(t *testing.T) {
	eachMethod(t, func(h *host) {
		master, terminal, err := pty.Open()
		must(h.T, err)
		defer master.Close()
		defer terminal.Close()
		must(h.T, terminal.Chmod(0o666))
		h.expect(nil, each("setsig", terminal.Name()))
	})
}

func TestConfinedProcessReachesOnlyItsPodsSockets(t *testing.T) {
	eachMethod(t, func(h *host) {
		name := filepath.Base(h.home)
		theirs := []string{h.path("state/keeper.sock"), h.path("systemd.sock"), "@" + name + "-bus", "/tmp/" + name + "-tmux"}
		ours := []string{h.path("state/own/app.sock"), "@" + name + "-own", "/tmp/" + name + "-own"}
		h.Cleanup(func() { _, _ = os.Remove(theirs[3]), os.Remove(ours[2]) })
		given := h.path("state/settings/given.sock")
		outsider := h.start(h.asUser(slices.Concat([]string{h.path("helper"), "serve", given, h.path("state/own/given.sock")}, theirs)...))
		sidecar, _ := h.launcher("pod", slices.Concat([]string{h.path("helper"), "serve", "relative.sock"}, ours)...)
		h.start(sidecar)
		must(h.T, os.Symlink(theirs[1], h.path("state/own/lure")))
		must(h.T, os.Symlink(theirs[3], h.path("state/own/tmp-lure")))
		server, err := net.Listen("tcp", "127.0.0.1:0")
		must(h.T, err)
		defer server.Close()
		h.expect(
			slices.Concat(
				each("connect", ours...), each("connect", "app.sock", "relative.sock", "/proc/self/cwd/app.sock", given, "given.sock"),
				each("connect-within", ours[0], ours[2]), each("dial", server.Addr().String())),
			slices.Concat(
				each("connect", theirs...), each("connect-within", theirs[3], "tmp-lure"),
				each("connect", "lure", "/proc/self/cwd/tmp-lure", "/proc/self/../"+outsider+"/root"+theirs[3])))
		if output, _ := h.run(h.path("helper"), "attempt", "link "+theirs[3], "connect linked"); strings.HasSuffix(output, succeeded+"\n") {
			h.Error("another's socket was reached through a link in a volume")
		}
	})
}

func TestBrokeredCallsEndAsTheKernelsDo(t *testing.T) {
	eachMethod(t, func(h *host) {
		got, err := h.run(h.path("helper"), "attempt", "signal-reaped", "connect-slowly full.sock")
		if want := "ESRCH\n" + succeeded + "\n"; got != want {
			h.Errorf("got %q, %v, want %q", got, err, want)
		}
	})
}

func TestShellKillsAllOfItsJobs(t *testing.T) {
	const flags = unix.SECCOMP_FILTER_FLAG_NEW_LISTENER | unix.SECCOMP_FILTER_FLAG_WAIT_KILLABLE_RECV
	if _, _, errno := unix.Syscall(unix.SYS_SECCOMP, unix.SECCOMP_SET_MODE_FILTER, flags, 0); errno == unix.EINVAL {
		t.Skip("before Linux 5.19, a signal can interrupt any brokered call")
	}
	eachMethod(t, func(h *host) {
		h.shell(`
			for job in $(seq 100); do sleep 60 >/dev/null 2>&1 & jobs="$jobs $!"; done
			for job in $jobs; do until read -r name <"/proc/$job/comm"; [ "$name" = sleep ]; do :; done; done
			kill $jobs`)
	})
}

func TestProcessThatOutlivesItsBrokerCannotReplaceIt(t *testing.T) {
	eachMethod(t, func(h *host) {
		if got := h.shell(h.path("helper") + " attempt replace-broker &"); got != "EBUSY\n" {
			h.Errorf("got %q, want EBUSY", got)
		}
	})
}

func TestOrdinaryToolsWorkWhenConfined(t *testing.T) {
	eachMethod(t, func(h *host) {
		got := h.shell(`
			mkdir -p a/b c; echo one >a/b/f; ln -s b/f a/l; chmod 751 a/b/f; touch -h -d @5 a/b/f a/l
			tar cf t.tar a; tar xf t.tar -C c; cp -a c/a d; mv d/b/f moved; stat -c '%a %Y' moved d/l
			scratch=$(mktemp -p /tmp); chmod 600 "$scratch"; rm "$scratch"
			scratch=$(mktemp -dp /tmp); mkdir "$scratch/a"; touch "$scratch/f"; ln "$scratch/f" "$scratch/a"; rm -r "$scratch"
			for group in $(id -G); do chgrp "$group" moved; done
			scratch=$(mktemp -p /dev/shm); rm "$scratch"
			sleep 600 & kill $!; wait $! 2>/dev/null || echo $?
			timeout 0.01 sleep 600 || echo $?`)
		if want := "751 5\n777 5\n143\n124\n"; got != want {
			h.Errorf("got %q, want %q", got, want)
		}
	})
}

func TestConfinedProcessReopensItsOutput(t *testing.T) {
	eachMethod(t, func(h *host) {
		must(h.T, h.asUser("mkfifo", h.path("state/stdout")).Run())
		fifo, err := os.OpenFile(h.path("state/stdout"), os.O_RDWR, 0)
		must(h.T, err)
		defer fifo.Close()
		cmd, _ := h.launcher("pod", "/bin/sh", "-c", "echo line >/dev/stdout")
		cmd.Stdout = fifo
		must(h.T, cmd.Run())
	})
}

func TestLauncherPassesOnSignalsTerminalAndExitCode(t *testing.T) {
	eachMethod(t, func(h *host) {
		cmd, _ := h.launcher("pod", "/bin/sh", "-c", `trap 'exit 7' USR1; trap 'exit 8' HUP; echo ready >/dev/tty; while :; do sleep 0.01; done`)
		cmd.SysProcAttr.Setctty = true
		terminal, err := pty.StartWithAttrs(cmd, nil, cmd.SysProcAttr)
		must(h.T, err)
		defer terminal.Close()
		var word string
		if _, err := fmt.Fscan(terminal, &word); word != "ready" {
			h.Errorf("got %q, %v", word, err)
		}
		must(h.T, cmd.Process.Signal(syscall.SIGUSR1))
		if exit, ok := errors.AsType[*exec.ExitError](cmd.Wait()); !ok || exit.ExitCode() != 7 {
			h.Errorf("got %v, want exit code 7", exit)
		}
	})
}

func TestLauncherSaysWhyACommandDidNotRun(t *testing.T) {
	eachMethod(t, func(h *host) {
		if _, err := h.run("absent"); fmt.Sprint(err) != `exec: "absent": executable file not found in $PATH` {
			h.Error(err)
		}
	})
}

func TestUserHasANameAndItsOwnTmpInNamespaces(t *testing.T) {
	t.Parallel()
	h := newHost(t, confine.Namespaces)
	if _, err := h.run("/bin/true"); err != nil && os.Getenv("E2E_REQUIRE_CONTAINERS") == "" {
		t.Skip(err)
	}
	got := h.shell(`getent passwd "$(whoami)" | cut -d: -f6; id -gn >/dev/null; ls /tmp /dev/shm`)
	if want := h.path("state/own") + "\n/dev/shm:\nfile\n\n/tmp:\n"; !strings.HasPrefix(got, want) {
		t.Errorf("got %q, want %q", got, want)
	}
}

func TestWithEntry(t *testing.T) {
	t.Parallel()
	entry := func(name string) []string { return []string{name, "x", "7"} }
	for database, want := range map[string]string{
		"":                          "pod7:x:7\n",
		"root:x:0:7":                "root:x:0:7\npod7:x:7\n",
		"# note\nlp:*:7:7\nb:x:8\n": "# note\nlp:x:7\nb:x:8\n",
	} {
		if got := withEntry(database, "7", entry); got != want {
			t.Errorf("%q became %q, want %q", database, got, want)
		}
	}
}
