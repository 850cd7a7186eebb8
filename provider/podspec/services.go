package podspec

import (
	"cmp"
	"net"
	"strconv"
	"strings"

	v1 "k8s.io/api/core/v1"
)

// AddServiceVars adds to vars the environment variables by which a pod finds a Service.
func AddServiceVars(vars map[string]string, service *v1.Service) {
	prefix, host := varName(service.Name), service.Spec.ClusterIP
	vars[prefix+"_SERVICE_HOST"] = host
	for i, port := range service.Spec.Ports {
		number := strconv.Itoa(int(port.Port))
		protocol := strings.ToLower(string(cmp.Or(port.Protocol, v1.ProtocolTCP)))
		address := protocol + "://" + net.JoinHostPort(host, number)
		if i == 0 {
			vars[prefix+"_SERVICE_PORT"] = number
			vars[prefix+"_PORT"] = address
		}
		if port.Name != "" {
			vars[prefix+"_SERVICE_PORT_"+varName(port.Name)] = number
		}
		link := prefix + "_PORT_" + number + "_" + varName(protocol)
		vars[link] = address
		vars[link+"_PROTO"] = protocol
		vars[link+"_PORT"] = number
		vars[link+"_ADDR"] = host
	}
}

func varName(name string) string { return strings.ToUpper(strings.ReplaceAll(name, "-", "_")) }
