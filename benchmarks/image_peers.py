"""An image's transfers by the driver's own calls. Each blocks until it has ended."""

import contextlib
import functools
import uuid
from collections.abc import Iterator
from typing import Any, Protocol

import numpy as np

import aiogpu
from benchmarks.peers import Peers, PyOpenCL


class RawImage(Protocol):
    """Holds texels like those that it was made for: four channels of float32 or uint8."""

    pinned: np.ndarray

    async def write(self, host: np.ndarray) -> None: ...

    async def read(self, out: np.ndarray) -> None: ...


class OpenCLImage:
    def __init__(self, peer: PyOpenCL, like: np.ndarray) -> None:
        self._cl, self._queue, cl = peer.cl, peer.queue, peer.cl
        kind = cl.channel_type.FLOAT if like.dtype == "f4" else cl.channel_type.UNORM_INT8
        format, size = cl.ImageFormat(cl.channel_order.RGBA, kind), like.shape[1::-1]
        self._image = cl.create_image(peer.context, cl.mem_flags.READ_WRITE, format, size)
        self._whole = {"origin": (0, 0), "region": size}
        self.pinned = peer.pinned(like.nbytes).view(like.dtype).reshape(like.shape)

    async def write(self, host: np.ndarray) -> None:
        self._cl.enqueue_copy(self._queue, self._image, host, **self._whole)

    async def read(self, out: np.ndarray) -> None:
        self._cl.enqueue_copy(self._queue, out, self._image, **self._whole)


@functools.cache
def _instance(vk: Any) -> Any:
    """Never destroyed: some drivers don't survive that."""
    application = vk.VkApplicationInfo(apiVersion=vk.VK_MAKE_VERSION(1, 1, 0))
    return vk.vkCreateInstance(vk.VkInstanceCreateInfo(pApplicationInfo=application), None)


class Vulkan:
    """A device of its own. `stack` destroys all that is made with it."""

    def __init__(self, info: aiogpu.DeviceInfo, stack: contextlib.ExitStack) -> None:
        import vulkan as vk  # not sooner: aiogpu may have to find the loader for it

        self.vk, self.stack = vk, stack
        cards = {self._uuid(card): card for card in vk.vkEnumeratePhysicalDevices(_instance(vk))}
        card = cards[info.uuid]
        self._memory = vk.vkGetPhysicalDeviceMemoryProperties(card)
        flags = [each.queueFlags for each in vk.vkGetPhysicalDeviceQueueFamilyProperties(card)]
        engines = vk.VK_QUEUE_COMPUTE_BIT | vk.VK_QUEUE_GRAPHICS_BIT
        # Either kind of queue may be the quicker, so both are measured.
        self.families = {"main": next(i for i, f in enumerate(flags) if f & engines)}
        for index, each in enumerate(flags):
            if each & vk.VK_QUEUE_TRANSFER_BIT and not each & engines:
                self.families.setdefault("transfer", index)
        queues = [
            vk.VkDeviceQueueCreateInfo(queueFamilyIndex=family, pQueuePriorities=[1.0])
            for family in self.families.values()
        ]
        self.device = vk.vkCreateDevice(card, vk.VkDeviceCreateInfo(pQueueCreateInfos=queues), None)
        stack.callback(vk.vkDestroyDevice, self.device, None)

    def create(self, kind: str, **fields: Any) -> Any:
        vk = self.vk
        description = getattr(vk, f"Vk{kind}CreateInfo")(**fields)
        made = getattr(vk, f"vkCreate{kind}")(self.device, description, None)
        self.stack.callback(getattr(vk, f"vkDestroy{kind}"), self.device, made, None)
        return made

    def give_memory(self, kind: str, made: Any, *choices: int) -> Any:
        """Of the first type that has the properties of the first choice that any has."""
        vk = self.vk
        needs = getattr(vk, f"vkGet{kind}MemoryRequirements")(self.device, made)
        index = next(
            index
            for wanted in choices
            for index in range(self._memory.memoryTypeCount)
            if needs.memoryTypeBits >> index & 1
            and self._memory.memoryTypes[index].propertyFlags & wanted == wanted
        )
        description = vk.VkMemoryAllocateInfo(allocationSize=needs.size, memoryTypeIndex=index)
        memory = vk.vkAllocateMemory(self.device, description, None)
        self.stack.callback(vk.vkFreeMemory, self.device, memory, None)
        getattr(vk, f"vkBind{kind}Memory")(self.device, made, memory, 0)
        return memory

    def _uuid(self, card: Any) -> str:
        vk = self.vk
        ids = vk.ffi.new("VkPhysicalDeviceIDProperties *")
        ids.sType = vk.VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_ID_PROPERTIES
        query = vk.ffi.new("VkPhysicalDeviceProperties2 *")
        query.sType, query.pNext = vk.VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_PROPERTIES_2, ids
        vk._vulkan.lib.vkGetPhysicalDeviceProperties2(card, query)  # it has no wrapper
        return str(uuid.UUID(bytes=bytes(vk.ffi.buffer(ids.deviceUUID))))


class VulkanImage:
    """`pinned` is its mapped staging buffer. The two copies are recorded once."""

    def __init__(self, peer: Vulkan, family: int, like: np.ndarray) -> None:
        self._vk, self._device, vk = peer.vk, peer.device, peer.vk
        self._queue, self._fence = vk.vkGetDeviceQueue(peer.device, family, 0), peer.create("Fence")
        self._pool = peer.create("CommandPool", queueFamilyIndex=family)
        extent, floats = vk.VkExtent3D(like.shape[1], like.shape[0], 1), like.dtype == "f4"
        usage = vk.VK_IMAGE_USAGE_TRANSFER_SRC_BIT | vk.VK_IMAGE_USAGE_TRANSFER_DST_BIT
        image = peer.create(
            "Image",
            imageType=vk.VK_IMAGE_TYPE_2D,
            format=vk.VK_FORMAT_R32G32B32A32_SFLOAT if floats else vk.VK_FORMAT_R8G8B8A8_UNORM,
            extent=extent,
            mipLevels=1,
            arrayLayers=1,
            samples=vk.VK_SAMPLE_COUNT_1_BIT,
            tiling=vk.VK_IMAGE_TILING_OPTIMAL,
            usage=usage | vk.VK_IMAGE_USAGE_SAMPLED_BIT | vk.VK_IMAGE_USAGE_STORAGE_BIT,
        )
        peer.give_memory("Image", image, vk.VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT)
        usage = vk.VK_BUFFER_USAGE_TRANSFER_SRC_BIT | vk.VK_BUFFER_USAGE_TRANSFER_DST_BIT
        staging = peer.create("Buffer", size=like.nbytes, usage=usage)
        visible = vk.VK_MEMORY_PROPERTY_HOST_VISIBLE_BIT | vk.VK_MEMORY_PROPERTY_HOST_COHERENT_BIT
        cached = visible | vk.VK_MEMORY_PROPERTY_HOST_CACHED_BIT  # or else reading it crawls
        memory = peer.give_memory("Buffer", staging, cached, visible)
        mapped = vk.vkMapMemory(peer.device, memory, 0, like.nbytes, 0)
        self.pinned = np.frombuffer(mapped, like.dtype).reshape(like.shape)

        colour, layout = vk.VK_IMAGE_ASPECT_COLOR_BIT, vk.VK_IMAGE_LAYOUT_GENERAL
        layers = vk.VkImageSubresourceLayers(colour, 0, 0, 1)
        whole = [vk.VkBufferImageCopy(imageSubresource=layers, imageExtent=extent)]
        first_use = vk.VkImageMemoryBarrier(
            dstAccessMask=vk.VK_ACCESS_TRANSFER_WRITE_BIT,
            newLayout=layout,
            srcQueueFamilyIndex=family,
            dstQueueFamilyIndex=family,
            image=image,
            subresourceRange=vk.VkImageSubresourceRange(colour, 0, 1, 0, 1),
        )
        stages = (vk.VK_PIPELINE_STAGE_TOP_OF_PIPE_BIT, vk.VK_PIPELINE_STAGE_TRANSFER_BIT)
        barriers = (0, None, 0, None, 1, [first_use])
        self._run(self._record(vk.vkCmdPipelineBarrier, *stages, 0, *barriers))
        self._up = self._record(vk.vkCmdCopyBufferToImage, staging, image, layout, 1, whole)
        self._down = self._record(vk.vkCmdCopyImageToBuffer, image, layout, staging, 1, whole)

    async def write(self, host: np.ndarray) -> None:
        if host is not self.pinned:
            np.copyto(self.pinned, host)
        self._run(self._up)

    async def read(self, out: np.ndarray) -> None:
        self._run(self._down)
        if out is not self.pinned:
            np.copyto(out, self.pinned)

    def _record(self, command: Any, *arguments: Any) -> Any:
        vk = self._vk
        one = vk.VkCommandBufferAllocateInfo(commandPool=self._pool, commandBufferCount=1)
        commands = vk.vkAllocateCommandBuffers(self._device, one)[0]
        vk.vkBeginCommandBuffer(commands, vk.VkCommandBufferBeginInfo())
        command(commands, *arguments)
        copy, host = vk.VK_PIPELINE_STAGE_TRANSFER_BIT, vk.VK_PIPELINE_STAGE_HOST_BIT
        written = vk.VK_ACCESS_TRANSFER_WRITE_BIT
        read = vk.VK_ACCESS_TRANSFER_READ_BIT | vk.VK_ACCESS_HOST_READ_BIT
        visible = vk.VkMemoryBarrier(srcAccessMask=written, dstAccessMask=written | read)
        vk.vkCmdPipelineBarrier(commands, copy, copy | host, 0, 1, [visible], 0, None, 0, None)
        vk.vkEndCommandBuffer(commands)
        return vk.VkSubmitInfo(pCommandBuffers=[commands])

    def _run(self, submission: Any) -> None:
        vk = self._vk
        vk.vkQueueSubmit(self._queue, 1, submission, self._fence)
        vk.vkWaitForFences(self._device, 1, [self._fence], True, 2**64 - 1)
        vk.vkResetFences(self._device, 1, [self._fence])


@contextlib.contextmanager
def raw_images(gpu: aiogpu.Device, peers: Peers, like: np.ndarray) -> Iterator[dict[str, RawImage]]:
    """By the peer's name. Their pinned memory must not be touched after the block."""
    if gpu.backend == "opencl":
        yield {"pyopencl": OpenCLImage(peers.pyopencl, like)} if peers.pyopencl else {}
        return
    with contextlib.ExitStack() as stack:
        peer = Vulkan(gpu.info, stack)
        yield {
            f"Vulkan's calls, {name} queue": VulkanImage(peer, family, like)
            for name, family in peer.families.items()
        }
