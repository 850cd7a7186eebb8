package vm

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strings"
	"testing"
	"time"

	"github.com/vkubelet/vkubelet/e2e/child"
	"github.com/vkubelet/vkubelet/e2e/expect"
)

const (
	// Where the guest finds the control plane and the registry. It reaches nothing else.
	hostIP       = "10.0.2.100"
	apiPort      = "6443"
	registryHost = hostIP + ":5000"
)

// guest is a running VM, whose disk forgets all writes at the end.
type guest struct {
	image, console string
	// These are the sockets of ssh's connection and of QEMU.
	control, monitor string
	// Both are on the host's loopback. The second has the same number in the guest.
	sshPort, kubeletPort int
}

// boot gives the guest the file archive as a second disk.
func boot(t *testing.T, apiServer, registry, archive string) *guest {
	t.Helper()
	script := exec.CommandContext(t.Context(), "./image.sh")
	script.Stderr = os.Stderr
	image, err := script.Output()
	expect.NoError(t, err)
	dir := t.TempDir()
	g := &guest{image: strings.TrimSpace(string(image)), console: filepath.Join(dir, "console.log"), control: filepath.Join(dir, "ssh")}
	g.monitor = filepath.Join(dir, "monitor")
	g.sshPort, g.kubeletPort = freePorts(t)

	accelerator := "tcg"
	if g.kvmWorks(t.Context()) {
		accelerator = "kvm"
	}
	t.Logf("booting with %s", accelerator)
	cmd := g.qemu(t.Context(), accelerator,
		// With fixed addresses, emulation translates each program only once.
		"-initrd", "initrd.img", "-append", "root=/dev/vda rw console=ttyS0 quiet mitigations=off norandmaps",
		"-drive", "file=disk.img,format=raw,if=virtio,snapshot=on", "-device", "virtio-rng-pci",
		"-drive", "file="+archive+",format=raw,if=virtio,readonly=on",
		"-qmp", "unix:"+g.monitor+",server=on,wait=off",
		"-chardev", "socket,id=swtpm,path="+startTPM(t, dir), "-tpmdev", "emulator,id=tpm,chardev=swtpm", "-device", "tpm-tis,tpmdev=tpm",
		// image.sh knows the two links by their addresses.
		"-device", "virtio-net-pci,netdev=console,mac=52:54:00:00:03:15,romfile=",
		"-netdev", fmt.Sprintf("user,id=console,net=10.0.3.0/24,restrict=on,ipv6=off,hostfwd=tcp:127.0.0.1:%d-:22", g.sshPort),
		"-device", "virtio-net-pci,netdev=uplink,mac=52:54:00:00:02:15,romfile=", "-netdev", strings.Join([]string{
			"user,id=uplink,restrict=on,ipv6=off",
			fmt.Sprintf("hostfwd=tcp:127.0.0.1:%[1]d-:%[1]d", g.kubeletPort),
			// Without a command, QEMU would put all connections through one.
			fmt.Sprintf("guestfwd=tcp:%s:%s-cmd:socat -lf /dev/null - TCP:%s", hostIP, apiPort, apiServer),
			fmt.Sprintf("guestfwd=tcp:%s-cmd:socat -lf /dev/null - TCP:%s", registryHost, registry),
		}, ","))
	cmd.Cancel = func() error { return nil } // The clean-ups still need the guest.
	qemu, err := child.Start(cmd, g.console)
	expect.NoError(t, err)
	t.Cleanup(qemu.Kill)

	ctx, cancel := context.WithTimeout(t.Context(), expect.Patience)
	defer cancel()
	expect.NoError(t, qemu.Await(ctx, func(ctx context.Context) error {
		_, err := g.try(ctx, "systemctl is-active multi-user.target", nil)
		return err
	}))
	// kexec-tools would turn each reboot into a start of the newer kernel.
	g.run(t, "echo LOAD_KEXEC=false >/etc/default/kexec")
	return g
}

func (g *guest) qemu(ctx context.Context, accelerator string, args ...string) *exec.Cmd {
	cpu := "qemu64"
	if accelerator == "kvm" {
		cpu = "host"
	}
	cmd := exec.CommandContext(ctx, "qemu-system-x86_64", append([]string{
		"-accel", accelerator, "-cpu", cpu, "-m", "1536", "-nodefaults", "-display", "none",
		"-serial", "stdio", "-kernel", "vmlinuz",
	}, args...)...)
	cmd.Dir = g.image
	return cmd
}

// kvmWorks runs the kernel as far as its search for a disk: inside another VM,
// KVM may open and still run nothing.
func (g *guest) kvmWorks(ctx context.Context) bool {
	ctx, cancel := context.WithTimeout(ctx, 10*time.Second)
	defer cancel()
	out, err := g.qemu(ctx, "kvm", "-no-reboot", "-append", "console=ttyS0 quiet panic=-1").Output()
	return runtime.GOARCH == "amd64" && err == nil && strings.Contains(string(out), "Unable to mount root fs")
}

func freePorts(t *testing.T) (first, second int) {
	t.Helper()
	var ports [2]int
	for i := range ports {
		listener, err := net.Listen("tcp", "127.0.0.1:0")
		expect.NoError(t, err)
		defer listener.Close() // Held so that they differ.
		ports[i] = listener.Addr().(*net.TCPAddr).Port
	}
	return ports[0], ports[1]
}

func (g *guest) sshArgs() []string {
	return []string{
		"-F", "none", "-i", filepath.Join(g.image, "key"), "-p", fmt.Sprint(g.sshPort),
		"-oUserKnownHostsFile=" + filepath.Join(g.image, "known_hosts"), "-oHostKeyAlias=vm", "-oUpdateHostKeys=no",
		"-oBatchMode=yes", "-oIdentitiesOnly=yes", "-oConnectTimeout=60", "-oServerAliveInterval=60",
		// One connection serves all commands, and ends with the VM.
		"-oControlMaster=auto", "-oControlPersist=yes", "-oControlPath=" + g.control,
		"-oKexAlgorithms=curve25519-sha256", "root@127.0.0.1",
	}
}

// try runs a script as root until its first failure, and returns both of its outputs.
func (g *guest) try(ctx context.Context, script string, stdin io.Reader) (string, error) {
	ctx, cancel := context.WithTimeout(ctx, expect.Patience)
	defer cancel()
	cmd := exec.CommandContext(ctx, "ssh", append(g.sshArgs(), "set -eo pipefail\n"+script)...)
	cmd.Stdin, cmd.WaitDelay = stdin, 10*time.Second
	out, err := cmd.CombinedOutput()
	if err != nil {
		err = fmt.Errorf("%s: %w\n%s", script, err, out)
	}
	return strings.TrimSpace(string(out)), err
}

func (g *guest) run(t *testing.T, script string) string {
	t.Helper()
	out, err := g.try(t.Context(), script, nil)
	expect.NoError(t, err)
	return out
}

// await repeats a script until it prints want.
func (g *guest) await(t *testing.T, script, want string) {
	t.Helper()
	expect.Eventually(t, script, func(ctx context.Context) error {
		out, err := g.try(ctx, script, nil)
		if err == nil && out != want {
			return fmt.Errorf("it prints %q, not %q", out, want)
		}
		return err
	})
}

// hangUp ends ssh's connection, which may be gone already.
func (g *guest) hangUp(t *testing.T) {
	_ = exec.CommandContext(t.Context(), "ssh", append([]string{"-O", "exit"}, g.sshArgs()...)...).Run()
}

// shutDownForReboot returns as the kernel restarts.
func (g *guest) shutDownForReboot(t *testing.T) {
	t.Helper()
	g.run(t, "systemd-run --on-active=1 --timer-property=AccuracySec=1 systemctl reboot")
	g.hangUp(t)
	expect.Eventually(t, "the shutdown", func(context.Context) error {
		if console, _ := os.ReadFile(g.console); !strings.Contains(string(console), "reboot: Restarting system") {
			return errors.New("the kernel has not restarted")
		}
		return nil
	})
}

// restart is for systemctl's commands reboot and kexec, and returns once the next boot has ended.
func (g *guest) restart(t *testing.T, command string) {
	t.Helper()
	const bootID = "/proc/sys/kernel/random/boot_id"
	last := g.run(t, "cat "+bootID)
	g.run(t, "systemd-run --on-active=1 --timer-property=AccuracySec=1 systemctl "+command)
	expect.Eventually(t, "the next boot", func(ctx context.Context) error {
		g.hangUp(t) // A connection to the last boot would hang.
		_, err := g.try(ctx, "test $(cat "+bootID+") != "+last+"; systemctl is-active multi-user.target", nil)
		return err
	})
}

// show is a script that prints properties of a unit, in the order given.
func show(unit string, properties ...string) string {
	words := []string{"echo"}
	for _, property := range properties {
		words = append(words, fmt.Sprintf("$(systemctl show --value --property=%s %s)", property, unit))
	}
	return strings.Join(words, " ")
}
