package container

import (
	"strings"
	"testing"

	"github.com/vkubelet/vkubelet/e2e/expect"
)

const (
	clusterDNS    = "10.96.0.53"
	clusterDomain = "example.test"
	podMaxPIDs    = "100"
)

// TestPods runs all that needs no node of its own, once under each runtime: crun's
// node has the generated bridge, and runc's a network add-on.
func TestPods(t *testing.T) {
	t.Parallel()
	for runtime, prepare := range map[string]func(*testing.T, ...string) node{"crun": newBridgeNode, "runc": newNode} {
		t.Run(runtime, func(t *testing.T) {
			t.Parallel()
			n := prepare(t)
			n.startForPodTests(runtime)
			for name, test := range podTests() {
				t.Run(name, func(t *testing.T) {
					t.Parallel()
					test(t, n.in(t))
				})
			}
		})
	}
}

func (n node) startForPodTests(runtime string) {
	n.T.Helper()
	n.Env = append(n.Env,
		"VKUBELET_OCI_RUNTIME="+runtime, "VKUBELET_POD_MAX_PIDS="+podMaxPIDs, "VKUBELET_PODS=250", "VKUBELET_CPU=16",
		"VKUBELET_CLUSTER_DOMAIN="+clusterDomain,
		"VKUBELET_RESOLV_CONF="+n.write("resolv.conf", "nameserver 198.51.100.53\nsearch host.test\n"),
		"VKUBELET_SECCOMP_DIR="+n.path("seccomp"), "VKUBELET_ALLOWED_UNSAFE_SYSCTLS=kernel.msg*",
	)
	n.Start()
	version := n.Object().Status.NodeInfo.ContainerRuntimeVersion
	expect.Equal(n.T, "runtime", strings.Split(version, "://")[0], runtime)
}

func podTests() map[string]func(*testing.T, node) {
	return map[string]func(*testing.T, node){
		"ImageDefaults": imageDefaults, "EmptyEntrypoint": emptyEntrypoint, "MissingCommand": missingCommand, "Restart": restart,
		"UsersAndGroups": usersAndGroups, "RunAsNonRoot": runAsNonRoot, "Capabilities": capabilities,
		"Confinement": confinement, "Privileged": privileged, "Seccomp": seccomp, "Sysctls": sysctls,
		"Refusals": refusals, "UserNamespace": userNamespace,

		"PodNamespaces": podNamespaces, "HostNamespaces": hostNamespaces, "SharedProcesses": sharedProcesses,
		"Debug": debug, "Hosts": hosts, "DNS": dns, "PodNetwork": podNetwork, "HostPort": hostPort,

		"FileVolumes": fileVolumes, "SecretsStayOffDisk": secretsStayOffDisk, "EmptyDirs": emptyDirs,
		"HostPaths": hostPaths, "SubPaths": subPaths, "SubPathLinks": subPathLinks,
		"Propagation": propagation, "Claims": claims, "VolumeGroup": volumeGroup,
		"NestedMounts": nestedMounts, "RecursiveReadOnly": recursiveReadOnly, "ImageVolumes": imageVolumes,
		"TooManySecrets": tooManySecrets,

		"Limits": limits, "OOMKilled": oomKilled, "PIDLimit": pidLimit, "Resize": resize, "Stats": stats,

		"LogFiles": logFiles, "Exec": execInside, "Attach": attach, "PortForward": portForward, "Probes": probes,
	}
}
