package static

import (
	"maps"
	"math"
	"slices"
	"strings"

	v1 "k8s.io/api/core/v1"
	apivalidation "k8s.io/apimachinery/pkg/api/validation"
	metavalidation "k8s.io/apimachinery/pkg/apis/meta/v1/validation"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/apimachinery/pkg/util/validation"
	"k8s.io/apimachinery/pkg/util/validation/field"
	"k8s.io/utils/ptr"
)

// validator applies the API server's rules to the fields that a node acts on. It leaves out
// those that are only for the control plane, and those that every provider refuses at admission.
type validator struct {
	pod         *v1.Pod
	volumeNames sets.Set[string]
	errors      field.ErrorList
}

// validate returns a message for each fault of a pod that has its defaults.
func validate(pod *v1.Pod) []string {
	v := &validator{pod: pod, volumeNames: sets.New[string]()}
	v.add(apivalidation.ValidateObjectMeta(&pod.ObjectMeta, true, apivalidation.NameIsDNSSubdomain, field.NewPath("metadata"))...)
	spec := field.NewPath("spec")
	v.references(spec)
	v.podSpec(spec)
	v.names(spec)
	v.dns(spec)
	v.podSecurity(spec.Child("securityContext"))
	v.volumes(spec.Child("volumes"))
	v.containers(spec)
	v.podResources(spec)

	var messages []string
	for _, err := range v.errors {
		messages = append(messages, err.Error())
	}
	return messages
}

func (v *validator) add(errs ...*field.Error) { v.errors = append(v.errors, errs...) }

func (v *validator) require(isSet bool, path *field.Path) {
	if !isSet {
		v.add(field.Required(path, ""))
	}
}

func (v *validator) forbid(isSet bool, path *field.Path, why string) {
	if isSet {
		v.add(field.Forbidden(path, why))
	}
}

// format applies one of the rules in apimachinery's validation package.
func (v *validator) format(value string, path *field.Path, rule func(string) []string) {
	if faults := rule(value); len(faults) > 0 {
		v.add(field.Invalid(path, value, faults[0]))
	}
}

func (v *validator) between(value, lowest, highest int64, path *field.Path) {
	if value < lowest || value > highest {
		v.add(field.Invalid(path, value, validation.InclusiveRangeError(int(lowest), int(highest))))
	}
}

// unique adds the value to those seen.
func (v *validator) unique(value string, seen sets.Set[string], path *field.Path) {
	if seen.Has(value) {
		v.add(field.Duplicate(path, value))
	}
	seen.Insert(value)
}

// exactlyOne takes whether each of the alternatives is set.
func (v *validator) exactlyOne(path *field.Path, alternatives string, isSet ...bool) {
	switch len(slices.DeleteFunc(isSet, func(set bool) bool { return !set })) {
	case 0:
		v.add(field.Required(path, "must have one of "+alternatives))
	case 1:
	default:
		v.add(field.Forbidden(path, "may have only one of "+alternatives))
	}
}

// oneOf accepts nil, for a field that is not set.
func oneOf[T ~string](v *validator, value *T, path *field.Path, allowed ...T) {
	if value != nil && !slices.Contains(allowed, *value) {
		v.add(field.NotSupported(path, *value, allowed))
	}
}

func hasNoBackstep(path string) []string {
	if slices.Contains(strings.Split(path, "/"), "..") {
		return []string{"must not contain '..'"}
	}
	return nil
}

// staysInside is the rule for a path that is joined to a folder of the host.
func staysInside(path string) []string {
	if strings.HasPrefix(path, "/") {
		return []string{"must be a relative path"}
	}
	return hasNoBackstep(path)
}

func sortedKeys[K ~string, V any](m map[K]V) []K { return slices.Sorted(maps.Keys(m)) }

func (v *validator) podSpec(path *field.Path) {
	spec := &v.pod.Spec
	oneOf(v, &spec.RestartPolicy, path.Child("restartPolicy"), v1.RestartPolicyAlways, v1.RestartPolicyOnFailure, v1.RestartPolicyNever)
	v.between(ptr.Deref(spec.ActiveDeadlineSeconds, 1), 1, math.MaxInt32, path.Child("activeDeadlineSeconds"))
	if spec.OS != nil {
		oneOf(v, &spec.OS.Name, path.Child("os", "name"), v1.Linux, v1.Windows)
	}
	if spec.RuntimeClassName != nil {
		v.format(*spec.RuntimeClassName, path.Child("runtimeClassName"), validation.IsDNS1123Subdomain)
	}
	v.forbid(spec.HostPID && ptr.Deref(spec.ShareProcessNamespace, false), path.Child("shareProcessNamespace"), "may not be set with hostPID")
	v.forbid(len(spec.EphemeralContainers) > 0, path.Child("ephemeralContainers"), "a static pod cannot have any")
	v.forbid(len(spec.SchedulingGates) > 0, path.Child("schedulingGates"), "a static pod is not scheduled")
	v.add(metavalidation.ValidateLabels(spec.NodeSelector, path.Child("nodeSelector"))...)
	for i, gate := range spec.ReadinessGates {
		v.add(metavalidation.ValidateLabelName(string(gate.ConditionType), path.Child("readinessGates").Index(i).Child("conditionType"))...)
	}
}

// names checks what goes into the pod's host name and hosts file.
func (v *validator) names(path *field.Path) {
	spec := &v.pod.Spec
	if spec.Hostname != "" {
		v.format(spec.Hostname, path.Child("hostname"), validation.IsDNS1123Label)
	}
	if spec.Subdomain != "" {
		v.format(spec.Subdomain, path.Child("subdomain"), validation.IsDNS1123Label)
	}
	if spec.HostnameOverride != nil {
		path := path.Child("hostnameOverride")
		v.format(*spec.HostnameOverride, path, validation.IsDNS1123Subdomain)
		v.forbid(len(*spec.HostnameOverride) > 64, path, "may not be longer than 64 characters")
		v.forbid(spec.HostNetwork || ptr.Deref(spec.SetHostnameAsFQDN, false), path, "may not be set with hostNetwork or setHostnameAsFQDN")
	}
	for i, alias := range spec.HostAliases {
		path := path.Child("hostAliases").Index(i)
		v.ip(alias.IP, path.Child("ip"))
		for j, name := range alias.Hostnames {
			v.format(name, path.Child("hostnames").Index(j), validation.IsDNS1123Subdomain)
		}
	}
}

func (v *validator) ip(value string, path *field.Path) {
	v.add(validation.IsValidIPForLegacyField(path, value, true, nil)...)
}

func (v *validator) dns(path *field.Path) {
	const maxNameservers, maxSearches, maxSearchLength = 3, 32, 2048
	spec := &v.pod.Spec
	oneOf(v, &spec.DNSPolicy, path.Child("dnsPolicy"), v1.DNSClusterFirst, v1.DNSClusterFirstWithHostNet, v1.DNSDefault, v1.DNSNone)

	config := ptr.Deref(spec.DNSConfig, v1.PodDNSConfig{})
	path = path.Child("dnsConfig")
	if spec.DNSPolicy == v1.DNSNone && len(config.Nameservers) == 0 {
		v.add(field.Required(path.Child("nameservers"), "dnsPolicy None needs one"))
	}
	if len(config.Nameservers) > maxNameservers {
		v.add(field.TooMany(path.Child("nameservers"), len(config.Nameservers), maxNameservers))
	}
	for i, server := range config.Nameservers {
		v.ip(server, path.Child("nameservers").Index(i))
	}
	if len(config.Searches) > maxSearches {
		v.add(field.TooMany(path.Child("searches"), len(config.Searches), maxSearches))
	}
	if all := strings.Join(config.Searches, " "); len(all) > maxSearchLength {
		v.add(field.TooLong(path.Child("searches"), all, maxSearchLength))
	}
	for i, domain := range config.Searches {
		if domain != "." {
			v.format(strings.TrimSuffix(domain, "."), path.Child("searches").Index(i), validation.IsDNS1123SubdomainWithUnderscore)
		}
	}
	for i, option := range config.Options {
		v.require(option.Name != "", path.Child("options").Index(i).Child("name"))
	}
}
