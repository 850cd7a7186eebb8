//go:build linux

package container

import (
	"bytes"
	"cmp"
	"context"
	_ "embed"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"strings"
	"time"

	"golang.org/x/sync/singleflight"
	v1 "k8s.io/api/core/v1"
	"k8s.io/utils/ptr"

	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/supervisor"
	"github.com/vkubelet/vkubelet/provider/supervisor/containerspec"
)

const (
	// defaultAppArmorProfile is the name of the profile in defaultAppArmorPolicy.
	defaultAppArmorProfile = "vkubelet-default"
	loadedAppArmorProfiles = "/sys/kernel/security/apparmor/profiles"
	appArmorParser         = "/sbin/apparmor_parser"
	appArmorParserTimeout  = 30 * time.Second
)

//go:embed apparmor.profile
var defaultAppArmorPolicy string

// appArmor checks and loads the host's AppArmor profiles. The zero value is ready to use.
type appArmor struct {
	loading singleflight.Group
}

func (*appArmor) enabled() bool {
	flag, _ := os.ReadFile("/sys/module/apparmor/parameters/enabled")
	return bytes.HasPrefix(flag, []byte("Y")) && exists(loadedAppArmorProfiles)
}

// has reports whether the kernel has the profile loaded.
func (*appArmor) has(profile string) bool {
	loaded, _ := os.ReadFile(loadedAppArmorProfiles) // absent without AppArmor
	return strings.Contains("\n"+string(loaded), "\n"+profile+" (")
}

// check refuses a pod that asks for a profile on a host without AppArmor, in the kubelet's
// words. A profile that is not loaded yet only makes its container wait.
func (a *appArmor) check(pod *v1.Pod) error {
	for _, ctr := range supervisor.PodContainers(pod) {
		asked := askedAppArmorProfile(pod, ctr.Container)
		if asked != nil && asked.Type != v1.AppArmorProfileTypeUnconfined && !a.enabled() {
			return &provider.Rejection{Reason: "AppArmor", Local: true, Message: fmt.Sprintf(
				"Cannot enforce AppArmor: AppArmor is not enabled on the host, and container %q has an appArmorProfile", ctr.Name)}
		}
	}
	return nil
}

// askedAppArmorProfile returns the container's profile, or else that of the deprecated
// annotation, or else the pod's, or nil.
func askedAppArmorProfile(pod *v1.Pod, c *v1.Container) *v1.AppArmorProfile {
	var annotated *v1.AppArmorProfile
	value := pod.Annotations[v1.DeprecatedAppArmorBetaContainerAnnotationKeyPrefix+c.Name]
	switch name, local := strings.CutPrefix(value, v1.DeprecatedAppArmorBetaProfileNamePrefix); {
	case local:
		annotated = &v1.AppArmorProfile{Type: v1.AppArmorProfileTypeLocalhost, LocalhostProfile: &name}
	case value == v1.DeprecatedAppArmorBetaProfileRuntimeDefault:
		annotated = &v1.AppArmorProfile{Type: v1.AppArmorProfileTypeRuntimeDefault}
	case value == v1.DeprecatedAppArmorBetaProfileNameUnconfined:
		annotated = &v1.AppArmorProfile{Type: v1.AppArmorProfileTypeUnconfined}
	}
	own := ptr.Deref(c.SecurityContext, v1.SecurityContext{})
	return cmp.Or(own.AppArmorProfile, annotated, supervisor.PodSecurity(pod).AppArmorProfile)
}

// profile names the loaded profile for a container, as containerd picks it. It is
// empty for a container that runs unconfined.
func (a *appArmor) profile(asked *v1.AppArmorProfile, privileged bool) (string, error) {
	switch {
	case asked != nil && asked.Type == v1.AppArmorProfileTypeLocalhost:
		name := ptr.Deref(asked.LocalhostProfile, "")
		if !a.has(name) {
			return "", fmt.Errorf("apparmor profile not found %s", name)
		}
		return name, nil
	case privileged, asked != nil && asked.Type == v1.AppArmorProfileTypeUnconfined:
		return "", nil
	case a.enabled() && exists(appArmorParser):
		return defaultAppArmorProfile, a.ensureDefault()
	case asked != nil:
		return "", errors.New("apparmor is not supported: the default profile needs AppArmor and " + appArmorParser)
	default:
		return "", nil
	}
}

// ensureDefault loads the default profile if need be. It asks the kernel each time,
// since a reload of the host's policy may drop the profile.
func (a *appArmor) ensureDefault() error {
	if a.has(defaultAppArmorProfile) {
		return nil
	}
	_, err, _ := a.loading.Do(defaultAppArmorProfile, func() (any, error) { return nil, loadDefaultAppArmorProfile() })
	return err
}

func loadDefaultAppArmorProfile() error {
	policy := defaultAppArmorPolicy
	// Later ABIs deny what the profile does not name, such as Unix sockets. Parsers before 3.0 know of none.
	if exists("/etc/apparmor.d/abi/3.0") {
		policy = "abi <abi/3.0>,\n" + policy
	}
	ctx, cancel := context.WithTimeout(context.Background(), appArmorParserTimeout)
	defer cancel()
	parser := exec.CommandContext(ctx, appArmorParser, "--replace", "--skip-cache")
	parser.Stdin, parser.Env, parser.WaitDelay = strings.NewReader(policy), []string{containerspec.DefaultPath}, time.Second
	if out, err := parser.CombinedOutput(); err != nil {
		return fmt.Errorf("loading the default AppArmor profile with %s: %w: %s", appArmorParser, cmp.Or(ctx.Err(), err), bytes.TrimSpace(out))
	}
	return nil
}
