//go:build linux

package container

import (
	"errors"
	"slices"
	"strings"
	"testing"

	v1 "k8s.io/api/core/v1"

	"github.com/vkubelet/vkubelet/provider"
)

func securedPod(shared v1.PodSecurityContext, own v1.SecurityContext) *v1.Pod {
	return &v1.Pod{Spec: v1.PodSpec{SecurityContext: &shared, Containers: []v1.Container{{Name: "main", SecurityContext: &own}}}}
}

func TestSELinuxOptionsPassIfTheyAskForNoConfinement(t *testing.T) {
	super, confined := &v1.SELinuxOptions{Type: "spc_t", Level: "s0"}, &v1.SELinuxOptions{Level: "s0:c1,c2"}
	r := &ociRuntime{settings: &Settings{}, facts: hostFacts{seLinux: true}}
	for name, c := range map[string]struct {
		shared, own *v1.SELinuxOptions
		privileged  bool
		refused     string
	}{
		"spc_t":                  {own: super},
		"the pod's spc_t":        {shared: super},
		"spc_t over the pod's":   {shared: confined, own: super},
		"privileged":             {own: confined, privileged: true},
		"privileged, in the pod": {shared: confined, privileged: true},
		"a level":                {shared: super, own: confined, refused: "spec.containers[0].securityContext.seLinuxOptions"},
		"the pod's level":        {shared: confined, refused: "spec.securityContext.seLinuxOptions"},
	} {
		err := r.Check(securedPod(v1.PodSecurityContext{SELinuxOptions: c.shared}, v1.SecurityContext{SELinuxOptions: c.own, Privileged: &c.privileged}))
		if (err != nil) != (c.refused != "") || err != nil && !strings.HasPrefix(err.Error(), c.refused) {
			t.Errorf("%s: got %v, want %q", name, err, c.refused)
		}
	}
}

func TestAppArmorAnnotationRanksBetweenTheFields(t *testing.T) {
	pod := securedPod(v1.PodSecurityContext{AppArmorProfile: &v1.AppArmorProfile{Type: v1.AppArmorProfileTypeRuntimeDefault}}, v1.SecurityContext{})
	main := &pod.Spec.Containers[0]
	want := func(kind v1.AppArmorProfileType) {
		t.Helper()
		if got := askedAppArmorProfile(pod, main); got.Type != kind {
			t.Errorf("got %v, want %s", got, kind)
		}
	}
	want(v1.AppArmorProfileTypeRuntimeDefault)
	pod.Annotations = map[string]string{v1.DeprecatedAppArmorBetaContainerAnnotationKeyPrefix + "main": "localhost/strict"}
	want(v1.AppArmorProfileTypeLocalhost)
	main.SecurityContext.AppArmorProfile = &v1.AppArmorProfile{Type: v1.AppArmorProfileTypeUnconfined}
	want(v1.AppArmorProfileTypeUnconfined)
}

func TestHostWithoutAppArmorRefusesOnlyPodsThatAskForIt(t *testing.T) {
	r := &ociRuntime{settings: &Settings{}}
	if r.appArmor.enabled() {
		t.Skip("this host has AppArmor")
	}
	under := func(kind v1.AppArmorProfileType) error {
		return r.Check(securedPod(v1.PodSecurityContext{AppArmorProfile: &v1.AppArmorProfile{Type: kind}}, v1.SecurityContext{}))
	}
	must(t, under(v1.AppArmorProfileTypeUnconfined))
	err := under(v1.AppArmorProfileTypeRuntimeDefault)
	if rejection, ok := errors.AsType[*provider.Rejection](err); !ok || rejection.Reason != "AppArmor" || !rejection.Local {
		t.Errorf("got %#v", err)
	}
}

func TestAnUnsupportedFieldGivesItsReasonToAForbiddenSysctl(t *testing.T) {
	pod := securedPod(v1.PodSecurityContext{Sysctls: []v1.Sysctl{{Name: "kernel.msgmax"}}}, v1.SecurityContext{})
	want := func(reason, message string) {
		t.Helper()
		err := (&ociRuntime{settings: &Settings{}}).Check(pod)
		if got, ok := errors.AsType[*provider.Rejection](err); !ok || got.Reason != reason || got.Message != message {
			t.Errorf("got %+v, want %s: %s", got, reason, message)
		}
	}
	const forbidden = `forbidden sysctl: "kernel.msgmax" not allowlisted`
	want("SysctlForbidden", forbidden)
	pod.Spec.ResourceClaims = []v1.PodResourceClaim{{Name: "gpu"}}
	want("UnsupportedField", "spec.resourceClaims: dynamic resource allocation is not supported; "+forbidden)
}

func TestThermalThrottleIsMaskedWhereACPUHasIt(t *testing.T) {
	cpus := t.TempDir()
	for _, file := range []string{"cpu0/thermal_throttle/core_throttle_count", "cpu1/online", "possible"} {
		put(t, cpus+"/"+file, "0")
	}
	if got := thermalThrottlePaths(cpus); !slices.Equal(got, []string{cpus + "/cpu0/thermal_throttle"}) {
		t.Errorf("got %v", got)
	}
}
