package hostinfo

import (
	"bufio"
	"io"
	"os"
	"slices"
	"strconv"
	"strings"
	"unicode/utf8"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	stats "k8s.io/kubelet/pkg/apis/stats/v1alpha1"

	"github.com/vkubelet/vkubelet/provider"
)

const (
	// maxInterfaces is how many are read. It leaves room for a network plugin that has one for each pod.
	maxInterfaces = 4096
	// maxPodInterfaces bounds the series of a pod that may make interfaces.
	maxPodInterfaces = 64
	// defaultInterface is the kubelet's choice, for pods and for the node.
	defaultInterface = "eth0"
)

// Interfaces returns the traffic of the host, and nothing on a system without /proc.
func Interfaces() []provider.InterfaceTraffic {
	return readInterfaces("/proc/self/net/dev", maxInterfaces)
}

// ThreadInterfaces returns the traffic of the pod whose network namespace the calling thread has joined.
func ThreadInterfaces() []provider.InterfaceTraffic {
	return readInterfaces("/proc/thread-self/net/dev", maxPodInterfaces)
}

func readInterfaces(path string, limit int) []provider.InterfaceTraffic {
	file, err := os.Open(path)
	if err != nil {
		return nil
	}
	defer file.Close()
	return parseInterfaces(file, limit)
}

// parseInterfaces returns limit of them at most, and also the default one, which the kernel may list anywhere.
func parseInterfaces(table io.Reader, limit int) (all []provider.InterfaceTraffic) {
	const headings = 2
	// An interface can be listed twice if others come and go meanwhile.
	seen := map[string]bool{}
	lines := bufio.NewScanner(table)
	lines.Buffer(make([]byte, 512), 4096)
	for i := 0; i < headings+maxInterfaces && lines.Scan(); i++ {
		if i < headings {
			continue
		}
		name, rest, _ := strings.Cut(lines.Text(), ":")
		name = strings.TrimLeft(name, " ")
		if !isReported(name) || seen[name] || len(all) >= limit && name != defaultInterface {
			continue
		}
		seen[name] = true
		// Each direction has eight columns.
		if columns := strings.Fields(rest); len(columns) == 16 {
			all = append(all, provider.InterfaceTraffic{Name: name, Received: parseTraffic(columns), Transmitted: parseTraffic(columns[8:])})
		}
	}
	return all
}

// isReported leaves out what cAdvisor does, and names that no label can hold.
func isReported(name string) bool {
	hasPrefix := func(prefix string) bool { return strings.HasPrefix(name, prefix) }
	return utf8.ValidString(name) && !slices.ContainsFunc([]string{"lo", "veth", "docker", "nerdctl"}, hasPrefix)
}

func parseTraffic(columns []string) provider.Traffic {
	figure := func(column int) provider.Figure {
		value, err := strconv.ParseUint(columns[column], 10, 64)
		return provider.Figure{Value: value, Known: err == nil}
	}
	return provider.Traffic{Bytes: figure(0), Packets: figure(1), Errors: figure(2), Dropped: figure(3)}
}

// NetworkStats is nil if there is no interface.
func NetworkStats(interfaces []provider.InterfaceTraffic) *stats.NetworkStats {
	if len(interfaces) == 0 {
		return nil
	}
	network := &stats.NetworkStats{Time: metav1.Now()}
	for _, i := range interfaces {
		entry := stats.InterfaceStats{
			Name:    i.Name,
			RxBytes: i.Received.Bytes.Pointer(), RxErrors: i.Received.Errors.Pointer(),
			TxBytes: i.Transmitted.Bytes.Pointer(), TxErrors: i.Transmitted.Errors.Pointer(),
		}
		network.Interfaces = append(network.Interfaces, entry)
		if i.Name == defaultInterface {
			network.InterfaceStats = entry
		}
	}
	return network
}
