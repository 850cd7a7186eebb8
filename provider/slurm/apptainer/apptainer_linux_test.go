package apptainer

import (
	"errors"
	"math"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"golang.org/x/sys/unix"
	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"

	"github.com/vkubelet/vkubelet/provider/podspec"
	"github.com/vkubelet/vkubelet/provider/supervisor/proc"
)

func TestFilterKeepsKeysAwayWhateverTheProfile(t *testing.T) {
	missing := filepath.Join(t.TempDir(), "missing")
	for name, c := range map[string]struct {
		security       v1.SecurityContext
		uid            uint32
		chown, unshare error
	}{
		"root":         {},
		"another user": {uid: 1000, chown: unix.ENOENT},
		"restricted root": {
			security: v1.SecurityContext{
				Capabilities:   &v1.Capabilities{Drop: []v1.Capability{"CHOWN"}},
				SeccompProfile: &v1.SeccompProfile{Type: v1.SeccompProfileTypeRuntimeDefault},
			},
			chown: unix.ENOENT, unshare: unix.EPERM,
		},
	} {
		proc.OnOwnThread(func() {
			want := func(call string, got, want error) {
				if !errors.Is(got, want) {
					t.Errorf("%s: %s gave %v, want %v", name, call, got, want)
				}
			}
			want("filterCalls", newPrivileges(c.security, c.uid).filterCalls(), nil)
			_, err := unix.KeyctlGetKeyringID(unix.KEY_SPEC_THREAD_KEYRING, false)
			want("keyctl", err, unix.ENOSYS)
			want("chown", os.Chown(missing, 1, 1), c.chown)
			_, _, errno := unix.RawSyscall(unix.SYS_SETGROUPS, math.MaxInt32, 0, 0)
			if skipped := errno == 0; skipped != (c.uid == 0) {
				t.Errorf("%s: setgroups gave %v", name, errno)
			}
			want("unshare", unix.Unshare(0), c.unshare)
		})
	}
}

func TestOnlyFUSEProcessesAreHelpers(t *testing.T) {
	start := func(name string) proc.Info {
		cmd := exec.CommandContext(t.Context(), filepath.Join(t.TempDir(), name))
		cmd.Args = []string{"sh", "-c", "echo; read line"}
		_, inputErr := cmd.StdinPipe()
		output, outputErr := cmd.StdoutPipe()
		if err := errors.Join(inputErr, outputErr, os.Symlink("/bin/sh", cmd.Path), cmd.Start()); err != nil {
			t.Fatal(err)
		}
		t.Cleanup(func() { _ = cmd.Wait() })
		_, readErr := output.Read(make([]byte, 1))
		info, err := proc.Lookup(cmd.Process.Pid)
		if err := errors.Join(readErr, err); err != nil {
			t.Fatal(err)
		}
		return info
	}
	start("logger")
	want := []proc.Identity{start("squashfuse_ll").Identity}
	if got, err := findHelpers(start("container")); err != nil || !slices.Equal(got, want) {
		t.Errorf("got %v and %v, want %v", got, err, want)
	}
}

func TestContainersThatRunTogetherGetDifferentGPUs(t *testing.T) {
	container := func(name string, gpus int64) v1.Container {
		limits := v1.ResourceList{gpuResource: *resource.NewQuantity(gpus, resource.DecimalSI)}
		return v1.Container{Name: name, Resources: v1.ResourceRequirements{Limits: limits}}
	}
	pod := &v1.Pod{Spec: v1.PodSpec{
		InitContainers: []v1.Container{container("sidecar", 1), container("init", 3)},
		Containers:     []v1.Container{container("first", 2), container("none", 0), container("last", 1)},
	}}
	pod.Spec.InitContainers[0].RestartPolicy = new(v1.ContainerRestartPolicyAlways)
	want := map[string]string{"sidecar": "4", "init": "5,6,7", "first": "5,6", "last": "7"}
	for _, c := range podspec.Containers(pod) {
		if got := visibleDevices(pod, c.Container, "4,5,6,7"); got != want[c.Name] {
			t.Errorf("container %s has %q, want %q", c.Name, got, want[c.Name])
		}
	}
}

func TestRefuseNamesOnlyWhatCannotBeHonoured(t *testing.T) {
	pod := &v1.Pod{Spec: v1.PodSpec{
		SecurityContext: &v1.PodSecurityContext{
			SeccompProfile: &v1.SeccompProfile{Type: v1.SeccompProfileTypeRuntimeDefault},
			SELinuxOptions: &v1.SELinuxOptions{Type: "container_t"},
		},
		Containers: []v1.Container{{SecurityContext: &v1.SecurityContext{
			Capabilities: &v1.Capabilities{Add: []v1.Capability{"net_bind_service"}, Drop: []v1.Capability{"ALL"}},
		}}},
	}}
	var refused podspec.Refusals
	if Refuse(pod, &refused); refused.Err() != nil {
		t.Fatalf("a chart's usual settings were refused: %v", refused.Err())
	}

	pod.Annotations = map[string]string{v1.DeprecatedAppArmorBetaContainerAnnotationKeyPrefix + "main": "runtime/default"}
	pod.Spec.SecurityContext.SeccompProfile.Type = v1.SeccompProfileTypeLocalhost
	own := pod.Spec.Containers[0].SecurityContext
	own.Capabilities.Add = append(own.Capabilities.Add, "SYS_ADMIN", "ALL")
	own.AppArmorProfile = &v1.AppArmorProfile{Type: v1.AppArmorProfileTypeRuntimeDefault}
	Refuse(pod, &refused)
	for _, field := range []string{
		"metadata.annotations[", "spec.securityContext.seccompProfile",
		"capabilities.add[1]", "capabilities.add[2]", "spec.containers[0].securityContext.appArmorProfile",
	} {
		if err := refused.Err(); err == nil || !strings.Contains(err.Error(), field) {
			t.Errorf("%s is not named in: %v", field, err)
		}
	}
}
