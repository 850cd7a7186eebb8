//go:build linux

package csi

import (
	"bufio"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"
	v1 "k8s.io/api/core/v1"
)

const mountPrivatelyArg = "mount-privately"

// mountPrivately is a process with mounts of its own. By listening on the socket that it inherits, it becomes its server.
func mountPrivately(path string) {
	fmt.Println(errors.Join(os.Mkdir(path, 0o750), unix.Mount("tmpfs", path, "tmpfs", 0, ""), unix.Listen(3, unix.SOMAXCONN)))
	_, _ = io.Copy(io.Discard, os.Stdin) // It waits to be killed.
}

func TestMountThatOnlyTheDriverSeesFails(t *testing.T) {
	r := newRig(t)
	socket, err := r.driver.listener.File()
	r.must(err)
	defer socket.Close()
	r.driver.setInterceptor(func(_, path string, _ func() error) error {
		server := exec.CommandContext(t.Context(), "/proc/self/exe", mountPrivatelyArg, path)
		server.ExtraFiles, server.SysProcAttr = []*os.File{socket}, &syscall.SysProcAttr{Unshareflags: unix.CLONE_NEWNS}
		_, inErr := server.StdinPipe()
		out, outErr := server.StdoutPipe()
		// Passing the socket on makes it block, here too.
		if err := errors.Join(inErr, outErr, server.Start(), unix.SetNonblock(int(socket.Fd()), true)); err != nil {
			return err
		}
		t.Cleanup(func() { _ = server.Wait() })
		if result, _ := bufio.NewReader(out).ReadString('\n'); result != "<nil>\n" {
			return errors.New(result)
		}
		return nil
	})
	r.wantMountError(inline("a"), "mountPropagation: Bidirectional")
}

func TestPublishThatTheNodeCannotSeeFails(t *testing.T) {
	r := newRig(t)
	r.driver.setInterceptor(func(string, string, func() error) error { return nil })
	r.wantMountError(inline("a"), "mountPropagation: Bidirectional")
}

func TestDriverNeedNotMountWhatItPublishes(t *testing.T) {
	r := newRig(t)
	r.driver.setInterceptor(func(_, path string, _ func() error) error { return os.Mkdir(path, 0o750) })
	r.mustMount(inline("a"))
}

func TestVolumeIsStagedAgainIfItsMountHasGone(t *testing.T) {
	r := newRig(t)
	r.mustMount(claim("a", "h"))
	second := claim("b", "h")
	second.Bound.Spec.CSI.NodeStageSecretRef = &v1.SecretReference{Namespace: "ns", Name: "s"}
	r.driver.locked(func() { r.must(r.driver.unmount(r.stagingPathOf(second))) })
	r.mustMount(second)
	r.wantCalls(stage, publish, stage, publish)
	staged, _ := r.driver.lastRequests()
	wantEqual(t, "the secret", staged.GetSecrets()["key"], "hunter2-ns-s")
}
