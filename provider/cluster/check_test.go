package cluster

import (
	"errors"
	"fmt"
	"strings"
	"testing"

	"github.com/vkubelet/vkubelet/provider"
)

func TestCheckNamesTheField(t *testing.T) {
	type refusal struct {
		spec, field string
		hostAccess  bool
	}
	cases := []refusal{
		{"volumes: [{emptyDir: {}}, {persistentVolumeClaim: {claimName: c}}]", "volumes[1].persistentVolumeClaim", false},
		{"volumes: [{ephemeral: {}}]", "volumes[0].ephemeral", false},
		{"volumes: [{csi: {driver: d}}]", "volumes[0].csi", false},
		{"resourceClaims: [{name: gpu}]", "resourceClaims", false},
		{"{setHostnameAsFQDN: true, subdomain: s}", "setHostnameAsFQDN", false},
		{"volumes: [{name: " + hostsVolume + ", emptyDir: {}}]", "volumes[0].name", false},
		{"affinity: {podAntiAffinity: {" + requiredField + ": [{namespaceSelector: {matchLabels: {a: b}}}]}}", "affinity.podAntiAffinity." + requiredField + "[0].namespaceSelector", false},
		{
			"affinity: {podAffinity: {" + requiredField + ": [{topologyKey: kubernetes.io/hostname, labelSelector: {matchExpressions: [{key: virtual-kubelet.io/a}]}}]}}",
			"affinity.podAffinity." + requiredField + "[0].labelSelector", false,
		},
		{"topologySpreadConstraints: [{whenUnsatisfiable: DoNotSchedule, labelSelector: {matchLabels: {virtual-kubelet.io/a: b}}}]", "topologySpreadConstraints[0].labelSelector", false},
		{"volumes: [{hostPath: {path: /}}]", "volumes[0].hostPath", true},
		{"hostNetwork: true", "hostNetwork", true},
		{"hostPID: true", "hostPID", true},
		{"hostIPC: true", "hostIPC", true},
		{"securityContext: {windowsOptions: {hostProcess: true}}", "securityContext.windowsOptions.hostProcess", true},
		{"securityContext: {seccompProfile: {type: Unconfined}}", "securityContext.seccompProfile", true},
	}
	for container, field := range map[string]string{
		"ports: [{containerPort: 1, hostPort: 1}]":                   "ports[0].hostPort",
		"livenessProbe: {tcpSocket: {port: 1, host: node}}":          "livenessProbe.tcpSocket.host",
		"lifecycle: {preStop: {httpGet: {port: 1, host: node}}}":     "lifecycle.preStop.httpGet.host",
		"securityContext: {privileged: true}":                        "securityContext.privileged",
		"securityContext: {procMount: Unmasked}":                     "securityContext.procMount",
		"securityContext: {appArmorProfile: {type: Unconfined}}":     "securityContext.appArmorProfile",
		"securityContext: {seLinuxOptions: {type: spc_t}}":           "securityContext.seLinuxOptions",
		"securityContext: {capabilities: {add: [CHOWN, SYS_ADMIN]}}": "securityContext.capabilities.add[1]",
	} {
		for _, list := range []string{"initContainers", "containers", "ephemeralContainers"} {
			cases = append(cases, refusal{list + ": [{" + container + "}]", list + "[0]." + field, true})
		}
	}
	for _, c := range cases {
		pod := homePod(t, c.spec)
		err := (&Settings{}).Check(pod)
		rejection, ok := errors.AsType[*provider.Rejection](err)
		if !ok || rejection.Reason != "UnsupportedField" || !strings.HasPrefix(rejection.Message, "spec."+c.field+": ") {
			t.Errorf("%s: want spec.%s refused, got %v", c.spec, c.field, err)
		}
		if ok && rejection.Local != c.hostAccess {
			t.Errorf("%s: Local is %t", c.spec, rejection.Local)
		}
		if err := (&Settings{AllowHostAccess: true}).Check(pod); (err == nil) != c.hostAccess {
			t.Errorf("%s, with host access allowed: got %v", c.spec, err)
		}
	}
}

func TestCheckPassesAConfinedPod(t *testing.T) {
	equal(t, nil, (&Settings{}).Check(homePod(t, `
volumes: [{emptyDir: {medium: Memory}}, {secret: {}}, {configMap: {}}, {projected: {}}, {downwardAPI: {}}, {image: {}}]
securityContext: {seccompProfile: {type: RuntimeDefault}, seLinuxOptions: {level: s0}}
containers:
- ports: [{containerPort: 80}]
  readinessProbe: {httpGet: {port: 80}}
  securityContext: {privileged: false, capabilities: {add: [NET_BIND_SERVICE], drop: [ALL]}}`)))
}

func TestAffinityBeyondOneNodeNeedsALabelThatTheSelectorFixes(t *testing.T) {
	home := homePod(t, "affinity: {podAffinity: {"+requiredField+": [{topologyKey: pool, labelSelector: {}}]}}")
	rejection, _ := errors.AsType[*provider.Rejection]((&Settings{}).Check(home))
	if rejection == nil || !rejection.Local || !strings.Contains(rejection.Message, "[0].topologyKey: ") {
		t.Errorf("want topologyKey refused on this node, got %+v", rejection)
	}
	equal(t, nil, (&Settings{NodeSelector: map[string]string{"pool": "gpu"}}).Check(home))
	equal(t, nil, translated(t, home).Spec.Affinity)
}

func TestFieldsOfTheNewestAPIAreRefusedIfDropped(t *testing.T) {
	older := homePod(t, "{volumes: [{name: v, emptyDir: {}}], containers: [{name: main}]}")
	for spec, field := range map[string]string{
		"volumes: [{name: v, emptyDir: {mode: 0700}}]":                                   "emptyDir.mode of volume v",
		"volumes: [{name: v, image: {reference: data}}]":                                 "the image volume v",
		"containers: [{name: main, volumeMounts: [{bindMountOptions: [noexec]}]}]":       "volumeMounts.bindMountOptions of container main",
		"containers: [{name: main, livenessProbe: {grpc: {mode: TLS}}}]":                 "grpc.mode of container main",
		"containers: [{name: main, startupProbe: {httpGet: {protocol: HTTP2}}}]":         "httpGet.protocol of container main",
		"containers: [{name: main, lifecycle: {preStop: {httpGet: {protocol: HTTP2}}}}]": "httpGet.protocol of container main",
	} {
		home := homePod(t, spec)
		equal(t, nil, checkNothingDropped(home, translated(t, home)))
		equal(t, "the remote cluster does not support "+field, fmt.Sprint(checkNothingDropped(home, older)))
	}
}
