"""The official Python SDK, doing what examples/java/alibaba's `Client` does. It runs in its own venv."""

import asyncio
import sys

from v2 import nacos

GROUP = "DEFAULT_GROUP"


def instance(service, port, **fields):
    return nacos.RegisterInstanceParam(
        service_name=service, ip="127.0.0.1", port=port, weight=2, metadata={"zone": "a"}, **fields
    )


async def show_instances(instances):
    print(f"orders={sorted(each.port for each in instances)}")


async def show_entry(tenant, group, data_id, content):
    print(f"app={content}")


async def main(servers, database_port, password=None):
    builder = nacos.ClientConfigBuilder().server_address(servers).log_dir("logs").cache_dir("cache")
    if password:
        builder.username("app").password(password)
    settings = builder.build()

    naming = await nacos.NacosNamingService.create_naming_service(settings)
    await naming.register_instance(instance("single", 9001))
    batch = [instance("batch", port, group_name="shop") for port in (9002, 9003)]
    await naming.batch_register_instances(
        nacos.BatchRegisterInstanceParam(service_name="batch", group_name="shop", instances=batch)
    )
    await naming.register_instance(instance("database", int(database_port), ephemeral=False))
    await naming.subscribe(
        nacos.SubscribeServiceParam(service_name="orders", subscribe_callback=show_instances)
    )
    services = await naming.list_services(nacos.ListServiceParam(group_name="shop"))
    print(f"services=[{', '.join(services.services)}]")

    config = await nacos.NacosConfigService.create_config_service(settings)
    published = await config.publish_config(nacos.ConfigParam(data_id="mine", group=GROUP, content="first"))
    print(f"published={str(published).lower()}")
    try:
        outdated = nacos.ConfigParam(data_id="mine", group=GROUP, content="second", cas_md5="outdated")
        overwritten = await config.publish_config(outdated)
    except nacos.NacosException:
        overwritten = False
    print(f"overwritten={str(overwritten).lower()}")
    await config.add_listener("app", GROUP, show_entry)
    print("ready")
    await asyncio.Event().wait()


asyncio.run(main(*sys.argv[1:]))
