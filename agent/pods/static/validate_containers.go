package static

import (
	"fmt"
	"math"
	"strings"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/intstr"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/apimachinery/pkg/util/validation"
	"k8s.io/apimachinery/pkg/util/validation/field"
	"k8s.io/utils/ptr"

	"github.com/vkubelet/vkubelet/provider/podspec"
)

func (v *validator) containers(spec *field.Path) {
	v.require(len(v.pod.Spec.Containers) > 0, spec.Child("containers"))
	names, hostPorts := sets.New[string](), sets.New[string]()
	for i, c := range podspec.Containers(v.pod) {
		v.format(c.Name, c.Path.Child("name"), validation.IsDNS1123Label)
		v.unique(c.Name, names, c.Path.Child("name"))
		v.require(c.Image != "", c.Path.Child("image"))
		v.forbid(c.Image != strings.TrimSpace(c.Image), c.Path.Child("image"), "may not start or end with white space")
		oneOf(v, &c.ImagePullPolicy, c.Path.Child("imagePullPolicy"), v1.PullAlways, v1.PullIfNotPresent, v1.PullNever)
		oneOf(v, &c.TerminationMessagePolicy, c.Path.Child("terminationMessagePolicy"),
			v1.TerminationMessageReadFile, v1.TerminationMessageFallbackToLogsOnError)
		v.restartPolicy(c)
		v.env(c)
		v.mounts(c)
		v.containerResources(c)
		v.containerSecurity(c)
		v.probes(c)
		v.hooks(c)
		if i < len(v.pod.Spec.InitContainers) {
			v.initContainer(c)
			v.ports(c, sets.New[string]())
		} else {
			v.ports(c, hostPorts)
		}
	}
}

func (v *validator) initContainer(c podspec.Container) {
	if podspec.IsSidecar(c.Container) {
		return
	}
	const why = "an init container needs restartPolicy Always for it"
	v.forbid(c.StartupProbe != nil, c.Path.Child("startupProbe"), why)
	v.forbid(c.ReadinessProbe != nil, c.Path.Child("readinessProbe"), why)
	v.forbid(c.LivenessProbe != nil, c.Path.Child("livenessProbe"), why)
	v.forbid(c.Lifecycle != nil, c.Path.Child("lifecycle"), why)
}

func (v *validator) restartPolicy(c podspec.Container) {
	oneOf(v, c.RestartPolicy, c.Path.Child("restartPolicy"),
		v1.ContainerRestartPolicyAlways, v1.ContainerRestartPolicyOnFailure, v1.ContainerRestartPolicyNever)
	v.forbid(c.RestartPolicy == nil && len(c.RestartPolicyRules) > 0, c.Path.Child("restartPolicyRules"), "they need the container's restartPolicy")
	for i, rule := range c.RestartPolicyRules {
		path := c.Path.Child("restartPolicyRules").Index(i)
		v.require(rule.Action != "", path.Child("action"))
		v.require(rule.ExitCodes != nil, path.Child("exitCodes"))
		if rule.ExitCodes != nil {
			oneOf(v, &rule.ExitCodes.Operator, path.Child("exitCodes", "operator"),
				v1.ContainerRestartRuleOnExitCodesOpIn, v1.ContainerRestartRuleOnExitCodesOpNotIn)
		}
	}
}

func (v *validator) env(c podspec.Container) {
	for i, variable := range c.Env {
		path := c.Path.Child("env").Index(i)
		// The name is left out: in NAME=value by mistake, the value may be a password.
		if faults := validation.IsRelaxedEnvVarName(variable.Name); len(faults) > 0 {
			v.add(field.Invalid(path.Child("name"), field.OmitValueType{}, faults[0]))
		}
		from := variable.ValueFrom
		if from == nil {
			continue
		}
		path = path.Child("valueFrom")
		v.forbid(variable.Value != "", path, "may not be set with value")
		v.exactlyOne(path, "fieldRef, resourceFieldRef and fileKeyRef",
			from.FieldRef != nil, from.ResourceFieldRef != nil, from.ConfigMapKeyRef != nil, from.SecretKeyRef != nil, from.FileKeyRef != nil)
		v.fieldRef(from.FieldRef, path.Child("fieldRef"),
			"spec.nodeName", "spec.host", "spec.serviceAccountName", "status.hostIP", "status.hostIPs", "status.podIP", "status.podIPs")
		v.resourceFieldRef(from.ResourceFieldRef, path.Child("resourceFieldRef"))
		v.fileKeyRef(from.FileKeyRef, path.Child("fileKeyRef"))
	}
}

func (v *validator) ports(c podspec.Container, hostPorts sets.Set[string]) {
	names := sets.New[string]()
	for i, port := range c.Ports {
		path := c.Path.Child("ports").Index(i)
		if port.Name != "" {
			v.format(port.Name, path.Child("name"), validation.IsValidPortName)
			v.unique(port.Name, names, path.Child("name"))
		}
		oneOf(v, &port.Protocol, path.Child("protocol"), v1.ProtocolTCP, v1.ProtocolUDP, v1.ProtocolSCTP)
		v.port(intstr.FromInt32(port.ContainerPort), path.Child("containerPort"))
		if port.HostPort != 0 {
			v.port(intstr.FromInt32(port.HostPort), path.Child("hostPort"))
			v.unique(fmt.Sprintf("%s/%s/%d", port.Protocol, port.HostIP, port.HostPort), hostPorts, path.Child("hostPort"))
		}
		v.forbid(v.pod.Spec.HostNetwork && port.HostPort != port.ContainerPort, path.Child("hostPort"), "with hostNetwork it must equal containerPort")
	}
}

func (v *validator) port(port intstr.IntOrString, path *field.Path) {
	if port.Type == intstr.String {
		v.format(port.StrVal, path, validation.IsValidPortName)
	} else {
		v.between(int64(port.IntVal), 1, math.MaxUint16, path)
	}
}

func (v *validator) probes(c podspec.Container) {
	v.probe(c.StartupProbe, c.Path.Child("startupProbe"), 1)
	v.probe(c.LivenessProbe, c.Path.Child("livenessProbe"), 1)
	v.probe(c.ReadinessProbe, c.Path.Child("readinessProbe"), math.MaxInt32)
	v.forbid(c.ReadinessProbe != nil && c.ReadinessProbe.TerminationGracePeriodSeconds != nil,
		c.Path.Child("readinessProbe", "terminationGracePeriodSeconds"), "a readiness probe stops no container")
}

func (v *validator) probe(probe *v1.Probe, path *field.Path, maxSuccessThreshold int64) {
	if probe == nil {
		return
	}
	v.exactlyOne(path, "exec, httpGet, tcpSocket and grpc", probe.Exec != nil, probe.HTTPGet != nil, probe.TCPSocket != nil, probe.GRPC != nil)
	v.actions(probe.Exec, probe.HTTPGet, probe.TCPSocket, path)
	if probe.GRPC != nil {
		v.port(intstr.FromInt32(probe.GRPC.Port), path.Child("grpc", "port"))
	}
	v.between(int64(probe.InitialDelaySeconds), 0, math.MaxInt32, path.Child("initialDelaySeconds"))
	v.between(int64(probe.TimeoutSeconds), 1, math.MaxInt32, path.Child("timeoutSeconds"))
	v.between(int64(probe.PeriodSeconds), 1, math.MaxInt32, path.Child("periodSeconds"))
	v.between(int64(probe.FailureThreshold), 1, math.MaxInt32, path.Child("failureThreshold"))
	v.between(int64(probe.SuccessThreshold), 1, maxSuccessThreshold, path.Child("successThreshold"))
	v.forbid(ptr.Deref(probe.TerminationGracePeriodSeconds, 1) < 1, path.Child("terminationGracePeriodSeconds"), "may not be less than 1")
}

func (v *validator) hooks(c podspec.Container) {
	if c.Lifecycle != nil {
		v.hook(c.Lifecycle.PostStart, c.Path.Child("lifecycle", "postStart"))
		v.hook(c.Lifecycle.PreStop, c.Path.Child("lifecycle", "preStop"))
	}
}

func (v *validator) hook(hook *v1.LifecycleHandler, path *field.Path) {
	if hook == nil {
		return
	}
	v.exactlyOne(path, "exec, httpGet and sleep", hook.Exec != nil, hook.HTTPGet != nil, hook.TCPSocket != nil, hook.Sleep != nil)
	v.actions(hook.Exec, hook.HTTPGet, hook.TCPSocket, path)
	if hook.Sleep != nil {
		v.forbid(hook.Sleep.Seconds < 0 || hook.Sleep.Seconds > *v.pod.Spec.TerminationGracePeriodSeconds,
			path.Child("sleep", "seconds"), "may be neither negative nor more than terminationGracePeriodSeconds")
	}
}

// actions checks those that probes and hooks have in common. Any may be nil.
func (v *validator) actions(exec *v1.ExecAction, get *v1.HTTPGetAction, socket *v1.TCPSocketAction, path *field.Path) {
	v.require(exec == nil || len(exec.Command) > 0, path.Child("exec", "command"))
	if get != nil {
		v.port(get.Port, path.Child("httpGet", "port"))
		oneOf(v, &get.Scheme, path.Child("httpGet", "scheme"), v1.URISchemeHTTP, v1.URISchemeHTTPS)
		for i, header := range get.HTTPHeaders {
			// The name is left out: in "Name: value" by mistake, the value may be a password.
			if faults := validation.IsHTTPHeaderName(header.Name); len(faults) > 0 {
				v.add(field.Invalid(path.Child("httpGet", "httpHeaders").Index(i).Child("name"), field.OmitValueType{}, faults[0]))
			}
		}
	}
	if socket != nil {
		v.port(socket.Port, path.Child("tcpSocket", "port"))
	}
}
