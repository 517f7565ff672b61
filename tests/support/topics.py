from kafka.admin import ConfigResource, ConfigResourceType


def topic_configs(admin, name):
    """The settings that were given to this topic, as text."""
    found = admin.describe_configs([ConfigResource(ConfigResourceType.TOPIC, name)])
    return {key: config["value"] for key, config in found["topic"][name].items()}
