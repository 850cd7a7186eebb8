//go:build linux

package container

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"

	"github.com/moby/profiles/seccomp"
	"github.com/opencontainers/runtime-spec/specs-go"
	v1 "k8s.io/api/core/v1"
	"k8s.io/utils/ptr"

	"github.com/vkubelet/vkubelet/provider/container/userns"
	"github.com/vkubelet/vkubelet/provider/supervisor/containerspec"
)

// setSecurity applies the security context, with the defaults of the kubelet and containerd.
func (b *specBuilder) setSecurity() error {
	granted := b.capabilities()
	b.spec.Process.Capabilities = &specs.LinuxCapabilities{Bounding: granted, Effective: granted, Permitted: granted}
	b.spec.Process.NoNewPrivileges = !ptr.Deref(b.security.AllowPrivilegeEscalation, true)
	// The runtime adds the harmless devices, such as /dev/null, by itself.
	b.spec.Linux.Resources.Devices = []specs.LinuxDeviceCgroup{{Allow: b.privileged(), Access: "rwm"}}
	var err error
	if b.spec.Process.ApparmorProfile, err = b.runtime.appArmor.profile(askedAppArmorProfile(b.request.Pod, b.request.Spec), b.privileged()); err != nil {
		return err
	}
	if b.privileged() {
		return b.addHostDevices()
	}
	if ptr.Deref(b.security.ProcMount, v1.DefaultProcMount) == v1.DefaultProcMount {
		maskKernelPaths(b.spec.Linux)
	}
	b.spec.Linux.Seccomp, err = b.seccompProfile()
	return err
}

func (b *specBuilder) capabilities() []string {
	if b.privileged() {
		return b.runtime.facts.capabilities
	}
	return containerspec.Capabilities(b.security, b.runtime.facts.capabilities)
}

func maskKernelPaths(linux *specs.Linux) {
	linux.MaskedPaths = append(containerspec.MaskedPaths(), thermalThrottlePaths("/sys/devices/system/cpu")...)
	linux.ReadonlyPaths = containerspec.ReadOnlyPaths()
}

// thermalThrottlePaths hold counters by which a container could watch the load of others.
func thermalThrottlePaths(cpus string) []string {
	entries, _ := os.ReadDir(cpus) // A host without the folder has nothing to mask.
	var paths []string
	for _, entry := range entries {
		if path := filepath.Join(cpus, entry.Name(), "thermal_throttle"); exists(path) {
			paths = append(paths, path)
		}
	}
	return paths
}

// seccompProfile comes after the capabilities, which the default profile depends on.
func (b *specBuilder) seccompProfile() (*specs.LinuxSeccomp, error) {
	switch profile := b.security.SeccompProfile; {
	case profile == nil || profile.Type == v1.SeccompProfileTypeUnconfined:
		return nil, nil
	case profile.Type == v1.SeccompProfileTypeRuntimeDefault:
		return seccomp.GetDefaultProfile(&b.spec)
	default:
		path := filepath.Join(string(b.runtime.settings.SeccompDir), filepath.Join("/", ptr.Deref(profile.LocalhostProfile, "")))
		body, err := os.ReadFile(path)
		if err != nil {
			return nil, fmt.Errorf("cannot load seccomp profile: %w", err)
		}
		filter, err := seccomp.LoadProfile(string(body), &b.spec)
		if err != nil || filter == nil {
			return nil, fmt.Errorf("%s is not a seccomp profile: %w", path, cmp.Or(err, errors.New("it has no defaultAction")))
		}
		return filter, nil
	}
}

// addHostDevices gives a privileged container the host's device nodes, except
// those that the runtime creates for each container.
func (b *specBuilder) addHostDevices() error {
	return filepath.WalkDir("/dev", func(path string, entry fs.DirEntry, err error) error {
		switch {
		case errors.Is(err, fs.ErrNotExist):
			return nil
		case err != nil:
			return err
		case entry.IsDir() && slices.Contains([]string{"/dev/pts", "/dev/shm", "/dev/mqueue"}, path):
			return fs.SkipDir
		case entry.Type()&fs.ModeDevice == 0 || path == "/dev/console" || path == "/dev/ptmx":
			return nil
		}
		if info, err := entry.Info(); err == nil {
			device := deviceNode(path, info)
			if hasUserNamespace(b.request.Pod) {
				// Its privileges end with its namespace, so it must not own the host's disks.
				device.UID, device.GID = new(uint32(userns.Size)), new(uint32(userns.Size))
			}
			b.spec.Linux.Devices = append(b.spec.Linux.Devices, device)
		}
		return nil
	})
}
