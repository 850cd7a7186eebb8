//go:build linux

package container

import (
	"errors"
	"fmt"
	"strings"
	"testing"

	v1 "k8s.io/api/core/v1"

	"github.com/vkubelet/vkubelet/provider/container/namespace"
	"github.com/vkubelet/vkubelet/provider/podspec"
)

func TestOnlyCrunRuncAndTheirWrappersHaveUserNamespaces(t *testing.T) {
	if err := namespace.CheckUsers(); err != nil {
		t.Skip(err)
	}
	r := &ociRuntime{engine: engine{program: "/bin/crun"}, handlers: RuntimeHandlers{
		{Name: "nvidia", Program: script(t, "nvidia", "echo NVIDIA Container Runtime; echo runc version 1.4.1")},
		{Name: "gvisor", Program: script(t, "runsc", "echo runsc version 1")},
		{Name: "gone", Program: "/no/such/program"},
	}}
	listed := r.withNamedHandlers([]v1.NodeRuntimeHandler{{Features: new(v1.NodeRuntimeHandlerFeatures)}})
	r.readUserSupport(t.Context()).describe(listed)
	for _, handler := range listed {
		if want := handler.Name == "" || handler.Name == "nvidia"; *handler.Features.UserNamespaces != want {
			t.Errorf("handler %q has userNamespaces: %t", handler.Name, !want)
		}
	}
}

func TestAnOldKernelRefusesOnlyPodsWithUserNamespaces(t *testing.T) {
	cause := errors.New("it needs Linux 6.3")
	r := &ociRuntime{users: &userSupport{tryKernel: func() error { return cause }}}
	for _, hostUsers := range []bool{true, false} {
		var refused podspec.Refusals
		r.checkUsers(&refused, &v1.Pod{Spec: v1.PodSpec{HostUsers: &hostUsers}})
		if strings.Contains(fmt.Sprint(refused.Err()), "spec.hostUsers: it needs Linux 6.3") == hostUsers {
			t.Errorf("hostUsers: %t gives %v", hostUsers, refused.Err())
		}
	}

	cause = nil
	var refused podspec.Refusals
	r.checkUsers(&refused, &v1.Pod{Spec: v1.PodSpec{HostUsers: new(false)}})
	if err := refused.Err(); err != nil {
		t.Errorf("once the cause is gone, the pod gets %v", err)
	}
}
