package slurm

import (
	"fmt"
	"regexp"
	"strings"
	"testing"

	v1 "k8s.io/api/core/v1"
	"sigs.k8s.io/yaml"
)

func podWithSpec(t *testing.T, spec string) *v1.Pod {
	t.Helper()
	var pod v1.Pod
	if err := yaml.UnmarshalStrict([]byte("{"+spec+"}"), &pod.Spec); err != nil {
		t.Fatal(err)
	}
	return &pod
}

func TestCheckPodRefusesByName(t *testing.T) {
	const (
		onHost    = "VKUBELET_SLURM_NETWORK=host"
		fromKey   = "{name: KEY, valueFrom: {secretKeyRef: {name: s, key: k}}}"
		keepAlive = "securityContext: {sysctls: [{name: net.ipv4.tcp_keepalive_time, value: '60'}]}"
	)
	hostPath := func(path string) string { return fmt.Sprintf("volumes: [{name: v, hostPath: {path: %s}}]", path) }
	for _, c := range []struct{ spec, setting, want string }{
		{"hostname: a, subdomain: b, hostAliases: [{ip: 192.0.2.1}], dnsPolicy: None, dnsConfig: {searches: [c]}, " + keepAlive, "", ""},
		// Only the compute nodes need pasta.
		{"dnsPolicy: ClusterFirst", "PATH=/absent", ""},
		{"dnsPolicy: ClusterFirstWithHostNet, hostPID: true, hostIPC: true", "", "dnsPolicy hostPID hostIPC"},
		{"containers: [{ports: [{containerPort: 80, hostPort: 80}]}]", "", "containers[0].ports[0].hostPort"},
		{"containers: [{ports: [{containerPort: 80, hostPort: 80}, {containerPort: 81, hostPort: 82}]}]", onHost, "containers[0].ports[1].hostPort"},
		{"securityContext: {runAsUser: 7, fsGroup: 8, supplementalGroups: [9]}, containers: [{securityContext: {capabilities: {add: [SYS_ADMIN]}}}]", "",
			"securityContext.supplementalGroups containers[0].securityContext.capabilities.add[0]"},
		{keepAlive, onHost, "sysctl"},
		{"securityContext: {sysctls: [{name: kernel.msgmax, value: '1'}]}", "", "sysctl"},
		{"volumes: [{name: a, persistentVolumeClaim: {claimName: c}}, {name: b, emptyDir: {medium: HugePages-2Mi}}]", "",
			"volumes[0].persistentVolumeClaim volumes[1].emptyDir.medium"},

		{"containers: [{env: [" + fromKey + ", {name: URL, value: 'x:$(KEY)'}], command: [a, $$(KEY), $KEY], args: [b, $(URL)]}]", "", "containers[0].args[1]"},
		{"containers: [{env: [" + fromKey + ", {name: KEY, value: plain}], command: [$(KEY)]}]", "", ""},
		{"initContainers: [{env: [" + fromKey + "], volumeMounts: [{subPathExpr: $(KEY)}]}]", "", "initContainers[0].volumeMounts[0].subPathExpr"},

		{hostPath("/work/alice/data"), "", ""},
		{hostPath("/home/alice/data"), "", ""},
		{hostPath("/elsewhere"), "", "volumes[0].hostPath.path"},
		{hostPath("/work/alice/data/../state"), "", "volumes[0].hostPath.path"},
		{hostPath("/work/alice/shared/jobs"), "", "volumes[0].hostPath.path"},
		{hostPath("/work/alice/keys"), "", "volumes[0].hostPath.path"},
		{hostPath("/home/alice"), "VKUBELET_DOCKER_CONFIG=/dev/null", "volumes[0].hostPath.path"},
		{hostPath("/run/munge/munge.socket.2"), "", "volumes[0].hostPath.path"},
	} {
		s, _ := completedSettings(t, "VKUBELET_ALLOWED_HOST_PATHS=/work/alice,/home/alice,/run", c.setting)
		err := s.CheckPod(podWithSpec(t, c.spec))
		var refused []string
		for _, match := range regexp.MustCompile(`(?:spec\.|forbidden )(\S+): `).FindAllStringSubmatch(fmt.Sprint(err), -1) {
			refused = append(refused, match[1])
		}
		if strings.Join(refused, " ") != c.want || (err == nil) != (c.want == "") {
			t.Errorf("%s with %q: got %v, want refusals of %q", c.spec, c.setting, err, c.want)
		}
	}
}
